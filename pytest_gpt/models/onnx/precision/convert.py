"""A route's precision knobs, applied to its model."""

from __future__ import annotations

import onnx

from pytest_gpt.core.job import Job
from pytest_gpt.core.routes import precisions
from pytest_gpt.models.onnx import onnx_files
from pytest_gpt.models.onnx.precision import attention, half, prepare
from pytest_gpt.models.onnx.precision import graph as edit
from pytest_gpt.models.onnx.precision.dialect import Dialect
from pytest_gpt.models.onnx.precision.knobs import BLOCK_BITS, FUSED, IN_PLACE, QUANTISED
from pytest_gpt.models.onnx.precision.outcome import Outcome, Stays
from pytest_gpt.models.onnx.precision.quantise import quantise


def convert(job: Job, dialect: Dialect) -> onnx.ModelProto:
    """The job's model in the form and the precisions that its route asks for. This fills in the job's notes and recipe.

    If no node changes its precision, the model is the one that fp32 gives, to the byte.
    """
    model = _in_precisions(job, dialect)
    if job.route.get(FUSED) == "off":
        attention.unfuse(model)
    if job.route.get(IN_PLACE) == "on":
        try:
            attention.grow_in_place(model, dialect.runs)
        except Stays as why:
            job.notes.append(f"{IN_PLACE}=on left the graph unchanged: {why}")
    for node in edit.nodes(model.graph):
        node.ClearField("doc_string")  # It held the node's knob.
    return model


def _in_precisions(job: Job, dialect: Dialect) -> onnx.ModelProto:
    asked, rest = precisions(job.route, job.groups)
    if set(asked.values()) <= {"fp32"}:
        return _load(job, dialect)

    def normalised() -> onnx.ModelProto:
        model = _load(job, dialect)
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
        for precision in sorted({quantised[knob] for knob in outcome.effective} - {"fp8"}):
            family = "-blocks:" if precision in BLOCK_BITS else "-int8:"
            job.recipe.update({knob: value for knob, value in job.route.items() if knob.startswith(family)})
    if "bf16" in narrow.values():
        prepare.raise_opset(model, half.BF16_OPSET)
    if narrow:
        half.narrow(model, narrow, dialect, outcome)
    job.notes.extend(outcome.notes(asked))
    return model if outcome.effective else _load(job, dialect)


def _load(job: Job, dialect: Dialect) -> onnx.ModelProto:
    model = onnx_files.load(job.model)
    prepare.tidy(model, job.spans)
    half.widen_bf16(model, dialect)
    if job.route.get(FUSED) == "on":
        attention.share_heads(model.graph)
    return model
