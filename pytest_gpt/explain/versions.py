"""The two versions of a part that are compared, built into one engine by the guard's own backend."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx

from pytest_gpt.backends import cpu
from pytest_gpt.core import routes
from pytest_gpt.core.arrays import Array, Arrays, Span
from pytest_gpt.core.engine import Engine
from pytest_gpt.core.job import Job
from pytest_gpt.explain.ablation_graph import SWITCHES, Layout, Switchboard, splice
from pytest_gpt.explain.subject import PRECISION, CannotTell, Subject
from pytest_gpt.models import layers
from pytest_gpt.models.onnx import onnx_files
from pytest_gpt.models.onnx.precision import knobs, prepare
from pytest_gpt.store.arrays import Archive, write_archive
from pytest_gpt.worker.locks import untimed_use

_COPIES = 4
"""Of both versions, that splicing and building hold in memory at once."""


@dataclass(frozen=True)
class Running:
    layers: list[str]
    """Those that have a switch."""
    watched: dict[str, tuple[str, str]]
    call: Callable[[Arrays, Collection[str]], dict[str, Array]]
    """With these layers as in the suspect version, and all others as in the good one."""


class Versions:
    """The source model and what a route makes of it, or the user's engine; or the pinned engine and today's model."""

    def __init__(self, subject: Subject, part: str) -> None:
        self._subject, self.part = subject, part
        if why := subject.why_no_layers(part):
            raise CannotTell(why)
        graph = subject.graph(part)
        assert graph is not None
        self.by_route = subject.is_built_here(part)
        self._route = routes.within(part, subject.route) if self.by_route else {}
        self._source, self._engine = graph.path, subject.other_version(part)

    @cached_property
    def layout(self) -> Layout:
        return Layout.of(self._named(onnx_files.read_graph(self._source, self._source.name)))

    @cached_property
    def precisions(self) -> dict[str, str]:
        """What the route asks of each node."""
        if not self.by_route:
            return {}
        groups = self._subject.bench.workload.job(self._route, Path(), self.part).groups
        grouped = {name: self._route.get(f"{PRECISION}:{group}") for group, names in groups.items() for name in names}
        by_layer = {
            layer: value
            for layer in {node.layer for node in self.layout.nodes}
            for knob, value in self._route.items()
            if knob.startswith(layers.PREFIX) and layers.covers(knob, layer)
        }
        asked, rest = routes.precisions(self._route, groups)
        whole = asked.get(PRECISION, "fp32")
        whole = rest if whole == "fp32" and set(asked.values()) & set(knobs.QUANTISED) else whole
        return {node.name: by_layer.get(node.layer) or grouped.get(node.name) or whole for node in self.layout.nodes}

    @cached_property
    def layer_precisions(self) -> dict[str, str]:
        """That of each layer's first node which is not left in fp32."""
        found: dict[str, str] = {}
        for node in self.layout.nodes if self.by_route else ():
            if found.get(node.layer, "fp32") == "fp32":
                found[node.layer] = self.precisions[node.name]
        return found

    @contextmanager
    def running(self, watch: Collection[str] = ()) -> Iterator[Running]:
        workload, worker = self._subject.bench.workload, self._subject.bench.worker
        folder = Path(tempfile.mkdtemp(dir=workload.paths.scratch))
        try:
            board = splice(self.layout, *self._models(folder), watch)
            job = self._job(board, folder)
            board.model.Clear()
            with untimed_use(worker):
                engine: Engine = worker.ask("build", job)
                with worker.load(engine, workload.plugins) as loaded:

                    def call(inputs: Arrays, on: Collection[str]) -> dict[str, Array]:
                        switches = np.array([layer in on for layer in board.layers], np.int32)
                        outputs: dict[str, Array] = worker.ask("run", loaded.handle, {**inputs, SWITCHES: switches})
                        return {name: outputs.pop(ours) for name, ours in board.outputs.items()} | outputs

                    yield Running(board.layers, board.watched, call)
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def _models(self, folder: Path) -> tuple[onnx.ModelProto, onnx.ModelProto]:
        """The good version, then the suspect one."""
        model = self._subject.bench.workload.parts[self.part].variant(self._route)
        size = sum(
            path.stat().st_size for path in (self._source, *(self._source.parent / n for n in model.weight_files))
        )
        if (needed := 2 * _COPIES * size) > cpu.free_memory():
            raise CannotTell(f"comparing the layers takes about {needed / 1e9:.1f} GB of free memory")
        source = self._named(onnx_files.load(self._source))
        if self._engine is None:
            other = onnx.ModelProto()
            other.CopyFrom(source)
            return other, source
        engine = onnx_files.load(
            self._engine.unpack(folder / "engine")[0] if self._engine.names else self._engine.files[0]
        )
        prepare.tidy(engine)
        return (engine, source) if self._subject.moved else (source, engine)

    @staticmethod
    def _named(model: onnx.ModelProto) -> onnx.ModelProto:
        """Tidy, with a name of its own on every node, and each layer's as it was."""
        prepare.tidy(model)
        heads, seen = layers.owners(model.graph), set()
        for index, node in enumerate(model.graph.node):
            if node.output and heads[index] == node.output[0] != node.name:
                node.name = node.output[0]
            elif not node.name or node.name in seen:
                node.name = f"{node.name or node.op_type}/explain{index}"
            seen.add(node.name)
        return model

    def _job(self, board: Switchboard, folder: Path) -> Job:
        """The route's precisions become groups, since the spliced graph has other layers."""
        (folder / "build").mkdir()
        job = self._subject.bench.workload.job(self._route, folder / "build", self.part)
        onnx_files.save(board.model, folder / "switchboard.onnx")
        spans = {**job.spans, SWITCHES: Span(*[[len(board.layers)]] * 3)}
        job = replace(job, model=folder / "switchboard.onnx", spans=spans, groups={}, shared=folder)
        if not self.by_route:
            return job
        groups = {"explain.fp32": list(board.fixed)}
        for node, precision in self.precisions.items():
            groups.setdefault(f"explain.{precision}", []).append(node)
        own = {f"{PRECISION}:{group}" for group in self._subject.bench.workload.parts[self.part].groups}
        route = {knob: v for knob, v in job.route.items() if knob not in own and not knob.startswith(layers.PREFIX)}
        route |= {f"{PRECISION}:{group}": group.removeprefix("explain.") for group in groups}
        off = {SWITCHES: np.zeros(len(board.layers), np.int32)}
        samples = [folder / f"samples{index}.zip" for index in range(len(job.samples))]
        for source, path in zip(job.samples, samples, strict=True):
            with Archive(source) as archive:
                write_archive(path, ((key, {**archive[key], **off}) for key in archive.entries))
        return replace(job, route=route, groups=groups, samples=samples)
