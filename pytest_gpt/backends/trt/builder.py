"""From an ONNX graph to a serialised TensorRT engine."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import Any

import numpy as np
from onnx import helper

from pytest_gpt.backends.trt import busy_shapes, knobs, named_axes, run_settings
from pytest_gpt.backends.trt.dialect import dialect
from pytest_gpt.backends.trt.library import Library, name_in_model
from pytest_gpt.core.arrays import Span
from pytest_gpt.core.identity import digest
from pytest_gpt.core.job import Job
from pytest_gpt.models.onnx import onnx_files
from pytest_gpt.models.onnx.precision import graph
from pytest_gpt.models.onnx.precision.convert import convert
from pytest_gpt.store.arrays import Archive

_DECOMPOSABLE = "TRT_decomposable"


def build(library: Library, job: Job) -> list[Path]:
    library.forget_errors()
    library.load_plugins(job.plugins)
    model = convert(job, dialect(library.takes_fp16_scales))
    for node in graph.nodes(model.graph):
        if node.op_type == "Attention" and node.domain in graph.STANDARD_DOMAINS:
            # Or the build fails wherever TensorRT has no fused kernel, as in fp32.
            graph.remove_where(node.attribute, lambda attribute: attribute.name == _DECOMPOSABLE)
            node.attribute.append(helper.make_attribute(_DECOMPOSABLE, 1))
    onnx_files.save(model, job.folder / "network.onnx")
    model.Clear()

    builder = library.builder()
    config = builder.create_builder_config()
    offered = knobs.offered(library, config)
    knobs.apply(library, config, job.route, offered)
    network = library.network(builder)
    parser = library.trt.OnnxParser(network, library.logger)
    if not parser.parse_from_file(str(job.folder / "network.onnx")):
        causes = [_parse_error(parser.get_error(index)) for index in range(parser.num_errors)]
        raise RuntimeError(f"TensorRT cannot parse the model: {'; '.join(causes[:4])}")
    _add_profiles(builder, config, network, job)

    # A tactic that is in the cache is not timed again, so another route's time would hide what a knob does to it.
    cache = job.shared / f"timing-{digest(knobs.of_builder(job.route, offered))[:16]}.cache"
    with library.timing_cache(config, cache):
        plan = builder.build_serialized_network(network, config)
        if plan is None:
            raise library.failure("TensorRT cannot build the engine")
    engine = job.folder / "engine.engine"
    engine.write_bytes(memoryview(plan))
    written = [engine, *run_settings.write(job.folder, knobs.wants_graph(job.route))]
    # With the same times a replay chooses the same tactics. With new ones, noise could make it slower.
    if cache.exists():
        written.append(Path(shutil.copy(cache, job.folder)))
    return written


def _parse_error(error: Any) -> str:
    if error.node() < 0:
        return str(error.desc())
    return f'node "{error.node_name()}" ({error.node_operator()}): {error.desc()}'


def _add_profiles(builder: Any, config: Any, network: Any, job: Job) -> None:
    """Tell TensorRT the range of each input whose shape varies, or whose values are a shape.

    The first profile takes every call, so a program that knows of no other still runs the plan.
    """
    outputs = [network.get_output(index).name for index in range(network.num_outputs)]
    spans: dict[str, Span] = {}
    values = {}
    tensor_names = {}
    axis_names = {}
    for tensor in map(network.get_input, range(network.num_inputs)):
        name = tensor.name
        if name not in job.spans:
            name = name_in_model(name, outputs)
        tensor_names[name] = tensor.name
        if tensor.is_shape_tensor:
            values[name] = _value_range(name, job.samples)
        elif -1 in tuple(tensor.shape):
            spans[name] = job.spans[name]
            axis_names[name] = [tensor.get_dimension_name(axis) for axis in range(len(tensor.shape))]
    if not spans and not values:
        return
    spans = named_axes.fitted(spans, axis_names, job.samples)
    for own_spans in [spans, *busy_shapes.spans_of(job, spans)]:
        profile = builder.create_optimization_profile()
        for name, span in own_spans.items():
            profile.set_shape(tensor_names[name], span.min, span.opt, span.max)
        for name, (least, usual, greatest) in values.items():
            profile.set_shape_input(tensor_names[name], least, usual, greatest)
        config.add_optimization_profile(profile)


def _value_range(name: str, archives: list[Path]) -> tuple[list[int], list[int], list[int]]:
    """For an input whose values are a shape: the least, the first and the greatest among the samples."""
    rows = []
    for path in archives:
        with Archive(path) as samples:
            rows += [samples[key][name].reshape(-1) for key in samples.entries]
    return np.min(rows, axis=0).tolist(), rows[0].tolist(), np.max(rows, axis=0).tolist()
