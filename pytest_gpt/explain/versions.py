"""The two versions of a part that are compared, built into one engine by the guard's own backend."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx

from pytest_gpt.backends import cpu
from pytest_gpt.core import routes
from pytest_gpt.core.arrays import Array, Arrays, Span
from pytest_gpt.core.job import Job
from pytest_gpt.explain.ablation_graph import SWITCHES, AblationGraph, LayerMap, splice
from pytest_gpt.explain.subject import PRECISION, CannotTell, Subject
from pytest_gpt.models import layers
from pytest_gpt.models.onnx import onnx_files
from pytest_gpt.models.onnx.precision import knobs, prepare
from pytest_gpt.store.arrays import Archive, write_archive
from pytest_gpt.worker.locks import untimed_use
from pytest_gpt.worker.server import Server

_COPIES = 4
"""How many copies of each version are in memory at once, while they are joined and built."""


@dataclass(frozen=True)
class Running:
    """The joined graph of both versions, loaded."""

    layers: list[str]
    """Those that have a switch."""
    watched: dict[str, tuple[str, str]]
    """For a tensor of the model: the outputs that show it in the good version, and in the suspect one."""
    call: Callable[[Arrays, Collection[str]], dict[str, Array]]
    """Run it with these layers as in the suspect version, and all others as in the good one."""


class Versions:
    """A good version of a part, and a suspect one.

    As a rule the source model is the good one, and the suspect is what a route makes of it, or the user's engine.
    If the model has moved, the pinned engine is the good one and today's model the suspect.
    """

    def __init__(self, subject: Subject, part: str) -> None:
        self._subject = subject
        self.part = part
        why = subject.why_no_layers(part)
        if why:
            raise CannotTell(why)
        graph = subject.graph(part)
        assert graph is not None
        self.by_route = subject.is_built_here(part)
        self._route = routes.within(part, subject.route) if self.by_route else {}
        self._source = graph.path
        self._engine = subject.other_version(part)

    @cached_property
    def layer_map(self) -> LayerMap:
        return LayerMap.of(self._named(onnx_files.read_graph(self._source, self._source.name)))

    @cached_property
    def precisions(self) -> dict[str, str]:
        """What the route asks of each node."""
        if not self.by_route:
            return {}
        groups = self._subject.bench.workload.job(self._route, Path(), self.part).groups
        by_group: dict[str, str | None] = {}
        for group, names in groups.items():
            by_group |= dict.fromkeys(names, self._route.get(f"{PRECISION}:{group}"))
        every_layer = {node.layer for node in self.layer_map.nodes}
        by_layer: dict[str, str] = {}
        for knob, value in self._route.items():
            if knob.startswith(layers.PREFIX):
                by_layer |= {layer: value for layer in every_layer if layers.covers(knob, layer)}
        asked, rest = routes.precisions(self._route, groups)
        whole = asked.get(PRECISION, "fp32")
        if whole == "fp32" and set(asked.values()) & set(knobs.QUANTISED):
            whole = rest  # Only some layers are quantised, and all others are the rest.
        return {
            node.name: by_layer.get(node.layer) or by_group.get(node.name) or whole for node in self.layer_map.nodes
        }

    @cached_property
    def layer_precisions(self) -> dict[str, str]:
        """Each layer's precision under the route: that of its first node which is not left in fp32."""
        if not self.by_route:
            return {}
        found: dict[str, str] = {}
        for node in self.layer_map.nodes:
            if found.get(node.layer, "fp32") == "fp32":
                found[node.layer] = self.precisions[node.name]
        return found

    @contextmanager
    def running(self, watch: Collection[str] = ()) -> Iterator[Running]:
        """Join the two versions, build them and load them. The tensors in `watch` become outputs too."""
        workload = self._subject.bench.workload
        worker = self._subject.bench.worker
        folder = Path(tempfile.mkdtemp(dir=workload.paths.scratch))
        try:
            joined = splice(self.layer_map, *self._models(folder), watch)
            job = self._job(joined, folder)
            joined.model.Clear()  # It is on disk now, and the build needs the memory.
            with untimed_use(worker):
                engine = worker.ask(Server.build, job)
                with worker.load(engine, workload.plugins) as loaded:

                    def call(inputs: Arrays, on: Collection[str]) -> dict[str, Array]:
                        switches = np.array([layer in on for layer in joined.layers], np.int32)
                        outputs = dict(worker.ask(Server.run, loaded.handle, {**inputs, SWITCHES: switches}))
                        return {name: outputs.pop(ours) for name, ours in joined.outputs.items()} | outputs

                    yield Running(joined.layers, joined.watched, call)
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def _models(self, folder: Path) -> tuple[onnx.ModelProto, onnx.ModelProto]:
        """The good version, then the suspect one."""
        model = self._subject.bench.workload.parts[self.part].variant(self._route)
        files = [self._source, *(self._source.parent / name for name in model.weight_files)]
        needed = 2 * _COPIES * sum(path.stat().st_size for path in files)
        if needed > cpu.free_memory():
            raise CannotTell(f"comparing the layers takes about {needed / 1e9:.1f} GB of free memory")
        source = self._named(onnx_files.load(self._source))
        if self._engine is None:  # The route makes the suspect out of the source, during the build.
            copy = onnx.ModelProto()
            copy.CopyFrom(source)
            return copy, source
        path = self._engine.paths[0]
        if self._engine.names:
            path = self._engine.unpack(folder / "engine")[0]
        engine = onnx_files.load(path)
        prepare.tidy(engine)
        if self._subject.moved:
            return engine, source
        return source, engine

    @staticmethod
    def _named(model: onnx.ModelProto) -> onnx.ModelProto:
        """Tidy a model and give every node a name of its own, without changing any layer's name."""
        prepare.tidy(model)
        owners = layers.owners(model.graph)
        seen = set()
        for index, node in enumerate(model.graph.node):
            named_by_output = bool(node.output) and owners[index] == node.output[0]
            if named_by_output and node.name != node.output[0]:
                node.name = node.output[0]
            elif not node.name or node.name in seen:
                node.name = f"{node.name or node.op_type}/explain{index}"
            seen.add(node.name)
        return model

    def _job(self, joined: AblationGraph, folder: Path) -> Job:
        """Write the joined graph to the folder, and return the job that builds it."""
        (folder / "build").mkdir()
        job = self._subject.bench.workload.job(self._route, folder / "build", self.part)
        onnx_files.save(joined.model, folder / "switchboard.onnx")
        shape = [len(joined.layers)]
        spans = {**job.spans, SWITCHES: Span(shape, shape, shape)}
        job = replace(job, model=folder / "switchboard.onnx", spans=spans, groups={}, shared=folder)
        if not self.by_route:
            return job
        # The joined graph has other layers, so the route's precisions become a group of nodes for each.
        groups = {"explain.fp32": list(joined.fixed)}
        for node, precision in self.precisions.items():
            groups.setdefault(f"explain.{precision}", []).append(node)
        own = {f"{PRECISION}:{group}" for group in self._subject.bench.workload.parts[self.part].groups}
        route = {knob: v for knob, v in job.route.items() if knob not in own and not knob.startswith(layers.PREFIX)}
        route |= {f"{PRECISION}:{group}": group.removeprefix("explain.") for group in groups}
        samples = _with_switches_off(job.samples, len(joined.layers), folder)
        return replace(job, route=route, groups=groups, samples=samples)


def _with_switches_off(archives: Sequence[Path], count: int, folder: Path) -> list[Path]:
    """Copies of the calibration samples for the joined graph, on which it runs as the good version."""
    off = {SWITCHES: np.zeros(count, np.int32)}
    copies = [folder / f"samples{index}.zip" for index in range(len(archives))]
    for source, copy in zip(archives, copies, strict=True):
        with Archive(source) as archive:
            write_archive(copy, ((key, {**archive[key], **off}) for key in archive.entries))
    return copies
