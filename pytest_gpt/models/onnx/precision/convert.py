"""A route's precision knobs, applied to its model."""

from __future__ import annotations

import onnx

from pytest_gpt.core.job import Job
from pytest_gpt.core.routes import precisions
from pytest_gpt.models.onnx import onnx_files
from pytest_gpt.models.onnx.precision import graph as edit
from pytest_gpt.models.onnx.precision import half, prepare
from pytest_gpt.models.onnx.precision.dialect import Dialect
from pytest_gpt.models.onnx.precision.knobs import QUANTISED
from pytest_gpt.models.onnx.precision.outcome import Outcome
from pytest_gpt.models.onnx.precision.quantise import quantise


def convert(job: Job, dialect: Dialect) -> onnx.ModelProto:
    """The job's model in the precisions that its route asks for. This also fills in the job's notes and recipe.

    If no node changes, the model is the one that fp32 gives, to the byte.
    """
    asked, rest = precisions(job.route, job.groups)
    if set(asked.values()) <= {"fp32"}:
        return _load(job)

    def normalised() -> onnx.ModelProto:
        model = _load(job)
        prepare.normalise(model, asked, job.groups)
        return model

    model = normalised()
    outcome = Outcome()
    narrow = {knob: value for knob, value in asked.items() if value in half.TYPES}
    quantised = {knob: value for knob, value in asked.items() if value in QUANTISED}
    if quantised:
        # The rest is the nodes without a knob, and what stays in floating point under a quantised one.
        if rest != "fp32":
            narrow = dict.fromkeys(["-precision", *quantised], rest) | narrow
        quantise(model, quantised, job, normalised, dialect, outcome, beside_half=bool(narrow))
        if any(quantised[knob] == "int8" for knob in outcome.effective):
            job.recipe.update({knob: value for knob, value in job.route.items() if knob.startswith("-int8:")})
    if "bf16" in narrow.values():
        prepare.raise_opset(model, half.BF16_OPSET)
    if narrow:
        half.narrow(model, narrow, dialect, outcome)
    job.notes.extend(outcome.notes(asked))
    if not outcome.effective:
        return _load(job)
    for node in edit.nodes(model.graph):
        node.ClearField("doc_string")  # It held the node's knob.
    return model


def _load(job: Job) -> onnx.ModelProto:
    model = onnx_files.load(job.model)
    prepare.tidy(model, job.spans)
    return model
