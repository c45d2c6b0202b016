"""A route's precision knobs, applied to its model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import onnx

from pytest_gpt.backends.precision import graph as edit
from pytest_gpt.backends.precision import half, int8
from pytest_gpt.backends.protocol import Job
from pytest_gpt.core.routes import Knob
from pytest_gpt.inputs import layers, onnx_files


@dataclass(frozen=True)
class Converted:
    model: onnx.ModelProto
    recipe: dict[str, str]
    notes: list[str]


def convert(job: Job, int8_knobs: Mapping[str, Knob], for_tensorrt: bool = False) -> Converted:
    """If no node changes, the model is the one that fp32 gives, to the byte."""
    asked = {knob: value for knob, value in job.route.items() if knob.partition(":")[0] == "-precision"}
    if set(asked.values()) <= {"fp32"}:
        return Converted(_load(job), {}, [])
    model, knob_of = _prepare(job, asked)
    wanted = {name: asked.get(knob, "fp32") for name, knob in knob_of.items()}
    changed: set[str] = set()
    recipe: dict[str, str] = {}
    if "int8" in wanted.values():
        settings = {name: knob.meaning(job.route.get(name, knob.default)) for name, knob in int8_knobs.items()}
        quantised = int8.quantise(
            model, {name for name in wanted if wanted[name] == "int8"}, settings, job, for_tensorrt
        )
        model, changed = quantised or (_prepare(job, asked)[0], set())
        recipe = settings if quantised else {}
    if narrow := {name: precision for name, precision in wanted.items() if precision in half.TYPES}:
        changed |= half.narrow(model, narrow)
    effective = {knob_of[name] for name in changed}
    notes = [
        f"{knob}={value} left the graph unchanged: no node that it covers can be converted to {value}"
        for knob, value in asked.items()
        if value != "fp32" and knob not in effective
    ]
    return Converted(model if changed else _load(job), recipe, notes)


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
