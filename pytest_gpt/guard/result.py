"""What a guard gives back to each way in."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from pytest_gpt.backends.runtime import Runtime
from pytest_gpt.core.engine import Engine
from pytest_gpt.core.explanation import Explanation
from pytest_gpt.core.problem import Problem
from pytest_gpt.core.verdicts import Outcome, Status
from pytest_gpt.guard.advice import as_problem
from pytest_gpt.guard.case import Case
from pytest_gpt.guard.explaining import NO_ENGINE
from pytest_gpt.guard.record import PIN, GateSummary, Record
from pytest_gpt.models import outline
from pytest_gpt.serving.exportable import Exportable
from pytest_gpt.serving.loaded import LoadedEngine
from pytest_gpt.store.assets import unpack
from pytest_gpt.store.pin import Pin
from pytest_gpt.store.pins import PinStore
from pytest_gpt.worker.locks import untimed_use


@dataclass(frozen=True)
class PendingPin:
    """Where a pin is to be written, once the test's body has passed."""

    store: PinStore
    references: Path
    replaces: Pin | None


@dataclass(frozen=True)
class Winner:
    """An engine that failed no gate, and the pin that describes it, whether that is stored or not."""

    pin: Pin
    engine: Engine
    assets: dict[str, Path]
    """The files of the pin's assets, by name."""
    case: Case
    pending: PendingPin | None
    """Set if this run is to store the pin."""

    def load(self, name: str, part: str = "") -> LoadedEngine:
        """In this process. The worker has shown that this is safe."""
        workload, engine = self.case.workload, self.engine.split()[part]
        runtime, valid = Runtime(self.case.worker.backend), outline.valid_shapes(self.pin, part)
        signature = replace(workload.signature(part), state=workload.state_of(part))
        model = self.pin.models_digest
        return LoadedEngine.load(runtime, engine, workload.plugins, signature, name, valid=valid, model=model)

    @property
    def exportable(self) -> Exportable:
        return Exportable(self.pin, self.engine, self.assets)

    @cached_property
    def asset_folder(self) -> Path | None:
        """Copies of the assets under their own names, which last as long as the engine's files. None without any."""
        if not self.assets:
            return None
        folder = Path(tempfile.mkdtemp(dir=self.case.workload.paths.scratch))
        unpack(self.assets, folder)
        return folder

    def using_device(self) -> AbstractContextManager[object]:
        return untimed_use(self.case.worker)


@dataclass(frozen=True)
class GuardResult:
    record: Record
    """Its `message` and `next_steps` are empty, and its texts have placeholders, until a way in spells them."""
    problem: Problem | None
    """Why the verdict is not `OK`. Beside a winner, it is a gate that could not decide."""
    winner: Winner | None
    explain: Callable[[], Explanation] = lambda: NO_ENGINE
    """It works for as long as the result's files last."""

    def committed(self) -> GuardResult:
        """Write the pin, if this run made one."""
        winner, record = self.winner, self.record
        if winner is None or winner.pending is None:
            return self
        pin, pending, store = winner.pin, winner.pending, winner.pending.store
        try:
            store.write(pin, winner.engine.paths, pending.references, winner.assets, pending.replaces)
        except (Problem, OSError) as fault:
            problem = as_problem(fault)
            return GuardResult(replace(record, verdict=problem.verdict, outcome=Outcome.FAILED), problem, None)
        written = GateSummary(PIN, Status.PASSED, "a new pin was written")
        gates = [written if gate.name == PIN else gate for gate in record.gates]
        warnings = [*record.warnings, *store.size_warnings(pin), *store.git_warnings(pin)]
        notes = list(record.notes)
        if pending.replaces and pending.replaces.engine != pin.engine and not pending.replaces.in_store:
            notes.append("the engine that it replaces stays until: pytest-gpt prune --delete")
        return replace(self, record=replace(record, pin_written=True, gates=gates, warnings=warnings, notes=notes))
