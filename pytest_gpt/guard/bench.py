"""Building, checking and timing the engines of one case."""

from __future__ import annotations

import itertools
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from pathlib import Path

from pytest_gpt.backends.protocol import Device, Engine
from pytest_gpt.core import accuracy, budget
from pytest_gpt.core.blind_spots import FlatColumns
from pytest_gpt.core.findings import Tally
from pytest_gpt.core.matched import Footprint
from pytest_gpt.core.metrics import Arrays
from pytest_gpt.core.race import Heats, Loader, Ratio, glimpse
from pytest_gpt.core.routes import Route
from pytest_gpt.core.timing import Call
from pytest_gpt.guard.case import Case
from pytest_gpt.guard.references import References
from pytest_gpt.guard.worker.client import Fault, Loaded, Worker
from pytest_gpt.inputs.samples import Sample, Samples
from pytest_gpt.store import files

_WORTH_SAVING = 0.1
"""In seconds."""
_STEADY_CALLS = 100
"""An engine that is wrong on one call in twenty gets through these less than once in a hundred times."""
_STEADY_SECONDS = 3

UNSTEADY = "its outputs vary from call to call"


def untimed_use(device: Device) -> AbstractContextManager[object]:
    """On a GPU, any work would spoil another process's timing."""
    return _lock(device) if device.exclusive else nullcontext()


def _lock(device: Device) -> AbstractContextManager[object]:
    return files.machine_lock(f"timing on {device.lock}")


class Bench:
    """Any method can raise the worker's Fault."""

    def __init__(self, case: Case, worker: Worker) -> None:
        self.case = case
        self.worker = worker
        self.device = worker.describe()[0]
        self.builds: list[tuple[float, int]] = []
        """The seconds and the engine's bytes, for each build so far."""
        self._footprints: dict[str, Footprint] = {}
        self._hard: set[str] = set()

    def build(self, route: Route, shelf: Path) -> Engine:
        """Build in a folder of its own, then move the engine's files to `shelf`."""
        with tempfile.TemporaryDirectory(dir=self.case.places.scratch) as folder:
            job = self.case.job(route, Path(folder))
            with untimed_use(self.device):
                start = time.monotonic()
                engine: Engine = self.worker.ask("build", job)
            self.builds.append((time.monotonic() - start, sum(path.stat().st_size for path in engine.files)))
            return engine.moved_to(shelf)

    def accuracy(
        self,
        engine: Engine,
        references: References,
        sets: Sequence[Samples],
        flat: FlatColumns | None = None,
        hasty: bool = False,
    ) -> Tally:
        """`hasty` starts with samples that failed before, and stops at a failure if the rest would take a while."""
        tally = Tally()
        samples = [(part, sample) for part in sets for sample in part.items]
        if hasty:
            samples.sort(key=lambda entry: entry[1].key not in self._hard)
        unjudged: list[tuple[Sample, Arrays, Arrays]] = []

        def judge() -> None:
            while unjudged:
                sample, inputs, outputs = unjudged.pop()
                failed, reference = tally.failed, references[sample]
                tally.add(sample.label, accuracy.judge(self.case.rules, outputs, reference, inputs), sample.part)
                if flat:
                    flat.add(outputs, reference)
                if tally.failed > failed:
                    self._hard.add(sample.key)

        with untimed_use(self.device), self.worker.load(engine.files, self.case.plugins, fresh=False) as loaded:
            start = time.monotonic()
            for part, sample in samples:
                inputs = part.inputs(sample)
                try:
                    outputs = self.worker.ask("run", loaded.handle, inputs, meanwhile=judge)
                except Fault as fault:
                    raise Fault(f"at {sample.label}: {fault}", fault.status) from None
                unjudged.append((sample, inputs, outputs))
                if hasty:
                    judge()
                    if tally.failed and (time.monotonic() - start) * (len(samples) / tally.seen - 1) > _WORTH_SAVING:
                        break
            judge()
        return tally

    def lapse(self, engine: Engine, references: References) -> Tally | None:
        """Repeat the whole check, since a race in a kernel spoils only some calls. Returns the first that fails."""
        deadline = time.monotonic() + _STEADY_SECONDS
        for _ in range((_STEADY_CALLS - 1) // sum(len(part.items) for part in self.case.sets)):
            if time.monotonic() > deadline:
                break
            if not (tally := self.accuracy(engine, references, self.case.sets)).passed:
                return tally
        return None

    def heats(self, candidate: Engine, reference: Engine, elsewhere: Worker | None = None, warm: bool = False) -> Heats:
        """A race that has not started. With `elsewhere`, the reference runs in that worker."""
        sides = [(self.worker, candidate), (elsewhere or self.worker, reference)]
        return Heats(self._loader(sides, list(self.case.timed), warm), list(self.case.timed))

    def glimpse(self, candidate: Engine, reference: Engine) -> tuple[Ratio, float] | None:
        sides = [(self.worker, candidate), (self.worker, reference)]
        return glimpse(self._loader(sides, list(self.case.timed), warm=True), len(self.case.timed))

    def alone(self, engine: Engine, shapes: Sequence[str] | None = None, worker: Worker | None = None) -> Loader:
        return self._loader([(worker or self.worker, engine)], shapes or list(self.case.timed))

    def calls(self, engine: Engine, loads: int = 1, count: int = 16) -> dict[str, list[Call]]:
        """Timed calls at each shape."""
        loader = self._loader([(self.worker, engine)], list(self.case.timed), warm=True)
        runs = [budget.time_alone(loader, len(self.case.timed), count) for _ in range(loads)]
        pooled = [list(itertools.chain(*parts)) for parts in zip(*runs, strict=True)]
        return dict(zip(self.case.timed, pooled, strict=True))

    def footprint(self, engine: Engine) -> Footprint:
        """Memory takes a process of its own to measure, so that is done only where it has a budget."""
        if engine.name not in self._footprints:
            memory = self._memory_bytes(engine) / 1e6 if self.case.matched.footprint.memory_mb else None
            self._footprints[engine.name] = Footprint(sum(path.stat().st_size for path in engine.files) / 1e6, memory)
        return self._footprints[engine.name]

    def _memory_bytes(self, engine: Engine) -> int:
        worker = self.worker.twin()
        with closing(worker), untimed_use(self.device), worker.load(engine.files, self.case.plugins) as loaded:
            for shape, sample in self.case.timed.items():
                worker.ask("prepare", loaded.handle, shape, self.case.data.inputs(sample))
            return int(worker.ask("memory", loaded.handle))

    def _loader(self, sides: Sequence[tuple[Worker, Engine]], shapes: Sequence[str], warm: bool = False) -> Loader:
        """With `warm`, the first load takes an engine that is still loaded. No gate's verdict rests on such a load."""
        count = itertools.count()

        @contextmanager
        def load(order: Sequence[int]) -> Iterator[_Stopwatch]:
            fresh = next(count) > 0 or not warm
            with ExitStack() as stack:
                stack.enter_context(_lock(self.device))
                loaded = {
                    side: stack.enter_context(sides[side][0].load(sides[side][1].files, self.case.plugins, fresh))
                    for side in order
                }
                for shape in shapes:
                    inputs = self.case.data.inputs(self.case.timed[shape])
                    for one in loaded.values():
                        one.worker.ask("prepare", one.handle, shape, inputs)
                yield _Stopwatch(loaded, shapes)

        return load


class _Stopwatch:
    def __init__(self, loaded: dict[int, Loaded], shapes: Sequence[str]) -> None:
        self._shapes = shapes
        self._loaded = loaded
        self.clock = loaded[0].clock
        self.single_threaded = all(one.single_threaded for one in loaded.values())

    def time(self, shape: int, sides: Sequence[int]) -> list[Call]:
        order = [self._loaded[side] for side in sides]
        if len({one.worker for one in self._loaded.values()}) == 1:
            return list(order[0].worker.ask("time", self._shapes[shape], [one.handle for one in order]))
        # A process that has just woken is cold, so across two workers each timed call follows an untimed one.
        return [one.worker.ask("time", self._shapes[shape], [one.handle] * 2)[1] for one in order]
