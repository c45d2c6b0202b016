"""A route's precision knobs, applied to its model."""

from __future__ import annotations

from collections.abc import Mapping

import onnx

from pytest_gpt.core.job import Job
from pytest_gpt.core.routes import Knob
from pytest_gpt.models import layers
from pytest_gpt.models.onnx import onnx_files
from pytest_gpt.models.onnx.precision import graph as edit
from pytest_gpt.models.onnx.precision import half, int8


def convert(job: Job, int8_knobs: Mapping[str, Knob], form: int8.QdqForm = int8.QdqForm.FUSED) -> onnx.ModelProto:
    """If no node changes, the model is the one that fp32 gives, to the byte. Fills in the job's notes and recipe."""
    asked = {knob: value for knob, value in job.route.items() if knob.partition(":")[0] == "-precision"}
    if set(asked.values()) <= {"fp32"}:
        return _load(job)
    model, knob_of = _prepare(job, asked)
    wanted = {name: asked.get(knob, "fp32") for name, knob in knob_of.items()}
    changed: set[str] = set()
    if "int8" in wanted.values():
        settings = {name: knob.meaning(job.route.get(name, knob.default)) for name, knob in int8_knobs.items()}
        quantised = int8.quantise(model, {name for name in wanted if wanted[name] == "int8"}, settings, job, form)
        model, changed = quantised or (_prepare(job, asked)[0], set())
        job.recipe.update(settings if quantised else {})
    if narrow := {name: precision for name, precision in wanted.items() if precision in half.TYPES}:
        changed |= half.narrow(model, narrow)
    effective = {knob_of[name] for name in changed}
    job.notes.extend(
        f"{knob}={value} left the graph unchanged: no node that it covers can be converted to {value}"
        for knob, value in asked.items()
        if value != "fp32" and knob not in effective
    )
    return model if changed else _load(job)


def _load(job: Job) -> onnx.ModelProto:
    model = onnx_files.load(job.model)
    edit.tidy(model)
    return model


def _prepare(job: Job, asked: Mapping[str, str]) -> tuple[onnx.ModelProto, dict[str, str]]:
    """The model with a name of its own on every node, and the knob that governs each node."""
    model = _load(job)
    edit.lift_constants(model.graph)
    grouped = {name: f"-precision:{group}" for group, names in job.groups.items() for name in names}
    taken = {node.name for node in model.graph.node}
    knob_of: dict[str, str] = {}
    owners = layers.owners(model.graph)
    by_layer = {}
    for knob in filter(lambda knob: knob.startswith(layers.PREFIX), asked):  # Of two for one layer, the later wins.
        covered = {layer for layer in set(owners) if layer and layers.covers(knob, layer)}
        if not covered:
            raise ValueError(f"{knob} matches no layer of the model")
        by_layer.update(dict.fromkeys(covered, knob))
    for index, node in enumerate(model.graph.node):
        knob = by_layer.get(owners[index] or "") or grouped.get(node.name, "")
        if not node.name or node.name in knob_of:
            node.name = f"{node.name or node.op_type}_{index}"
            while node.name in taken:
                node.name += "_"
        knob_of[node.name] = knob if knob in asked else "-precision"
    return model, knob_of
