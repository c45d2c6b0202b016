"""One guard in one of the four modes: which engine is under test, and what it must pass."""

from __future__ import annotations

import dataclasses
import shlex
import statistics
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path

from pytest_gpt.backends.protocol import Engine
from pytest_gpt.core.blind_spots import FlatColumns
from pytest_gpt.core.findings import Finding, Tally
from pytest_gpt.core.matched import PLATFORM_PARTS
from pytest_gpt.core.problem import Problem, Step
from pytest_gpt.core.race import GAIN
from pytest_gpt.core.record import NO_RACE, Record, SampleLoss, Trial, route_label
from pytest_gpt.core.routes import parse_route, text_of
from pytest_gpt.guard import auto, candidates, exchange, references, thin_data
from pytest_gpt.guard.bench import UNSTEADY, Bench
from pytest_gpt.guard.case import Case
from pytest_gpt.guard.pinning import make_pin
from pytest_gpt.guard.progress import Progress
from pytest_gpt.guard.references import References
from pytest_gpt.guard.runtimes import Runtimes
from pytest_gpt.guard.selection import Choice
from pytest_gpt.guard.settings import Settings
from pytest_gpt.guard.speed import SpeedGates, Unraceable
from pytest_gpt.guard.standing import Standing
from pytest_gpt.guard.worker.client import Fault, Worker
from pytest_gpt.store.arrays import Archive
from pytest_gpt.store.pin import Pin
from pytest_gpt.store.pins import PinStore


class Guard:
    """`run` fills in the record and raises a Problem if the guard fails. It writes no pin; `commit` does."""

    def __init__(
        self, case: Case, record: Record, settings: Settings, runtimes: Runtimes, progress: Progress, stack: ExitStack
    ) -> None:
        self._case = case
        self._record = record
        self._settings = settings
        self._runtimes = runtimes
        self._progress = progress
        self._stack = stack
        self._bench = Bench(case, runtimes.worker(case.matched.platform.backend))
        self._store = PinStore(settings.pins, settings.root, settings.store)
        self._old: Standing | None = None
        self._new: tuple[Pin, Engine] | None = None
        self._searched = False
        self.undecided: Problem | None = None
        """A speed gate that could not tell. It makes the test a skip, once the body has passed."""

    def run(self) -> Engine:
        """The engine under test, once it has passed."""
        try:
            try:
                engine = self._dispatch()
            finally:
                self._report_creep()
                self._bench.worker.release()
            if self.undecided and self._settings.strict:
                raise self.undecided
        except Fault as fault:
            raise self._explained(Problem(str(fault), candidates.SEARCH_AGAIN, verdict=fault.status)) from None
        except Problem as problem:
            raise self._explained(problem) from None
        return engine

    def commit(self) -> None:
        """Write the pin, if this run made one."""
        if self._new:
            pin, engine = self._new
            self._store.write(pin, engine.files, self._today.path, self._old.pin if self._old else None)
            self._record.pin_written = True
            self._record.warnings += [*self._store.size_warnings(pin), *self._store.git_warnings(pin)]

    def _dispatch(self) -> Engine:
        settings, record, target = self._settings, self._record, self._case.matched.platform.target
        record.pin = self._store.name(self._store.path(record.test, target))
        pin = self._store.read(record.test, target)
        if pin is None:
            if settings.replay or not (settings.update or settings.tune):
                raise self._no_pin(target)
            return self._renew(replay=False)

        old = self._old = Standing.of(pin, self._case, self._store, settings, self._stack)
        record.changed = list(old.changes.values())
        record.pinned = Trial(pin.route, "ok", pin.loss, statistics.fmean(pin.latency_ms.values() or [0]), pin.speedup)
        record.creep = pin.creep.after({}, pin.speedup)
        record.warnings += old.warnings()
        for damage in old.damage:
            self._concede(damage)
        plain = not (settings.update or settings.tune or settings.replay)
        if plain and old.stale:
            raise self._stale(old)
        if weaker := old.weaker(settings):
            self._concede(weaker)
        if (
            settings.tune
            or settings.replay
            or settings.imported
            or (settings.update and (old.stale or record.accepted))
        ):
            if old.stale and not settings.update:
                record.warnings.append(f"the pin is stale, and fails plain pytest until --trt-update: {old.staleness}")
            return self._renew(settings.replay)
        return self._check(old)

    def _check(self, old: Standing) -> Engine:
        """The pinned bytes."""
        assert old.engine is not None
        record, pin = self._record, old.pin
        record.speedup, record.trials, record.from_pin = pin.speedup, pin.trials, True
        if pin.cut:
            record.warnings.append(
                "--trt-budget cut the search behind this pin; finish it with --trt-tune --trt-update"
            )
        try:
            self._pass_accuracy(Choice(pin.route, old.engine, pin.speedup), self._pinned_references(old), "pinned")
        except Fault as fault:
            raise Problem(
                f"the pinned engine does not run: {fault}",
                Step("Build and pin it again:", "--trt-update --trt-tune --trt-accept"),
                verdict="stale" if old.changes.keys() & set(PLATFORM_PARTS) else "broken-pin",
                details=[
                    (
                        "runtime",
                        f"pinned with {pin.matched.platform.runtime}, now {self._case.matched.platform.runtime}",
                    )
                ],
            ) from None
        gates = SpeedGates(self._bench, old.engine, record)
        self._pass_budget(gates, 1)
        if "driver" in old.changes and "device" not in old.changes:
            for problem in gates.against_record(pin):
                self._object(problem, pinning=False)
        else:
            record.notes.append(f"{NO_RACE}: the pin is fresh, so there is nothing to race; the speed-up is the pin's")
        return old.engine

    def _renew(self, replay: bool, brief: bool = False) -> Engine:
        """A new engine, held to the pin if there is one. `brief` leaves out what a verdict does not need."""
        case, record, old, updating = self._case, self._record, self._old, self._settings.update
        case.check_groups()
        if updating:
            self._store.require_writable()
        if old:
            self._check_drift(old)
        judge = self._pinned_references(old) if old and not updating else References([self._today])
        record.warnings += [*judge.check_teeth(case), *thin_data.warnings(case)]
        cached: list[Trial] = []
        if self._settings.imported:
            choice, cached = exchange.imported(self._bench, self._settings.imported)
        elif replay:
            assert old is not None
            if updating and not case.space.allows(parse_route(old.pin.route)):
                raise Problem(
                    f"routes= no longer allows the pinned route {route_label(old.pin.route)}",
                    Step("Search today's routes:", "--trt-update"),
                    verdict="stale",
                )
            choice = candidates.rebuild(self._bench, old.pin)
        else:
            choice = candidates.search(
                self._bench, judge, self._settings, self._progress, record, old.pin if old else None
            )
            self._searched = True
        record.speedup = choice.speedup
        record.notes += filter(None, [choice.note])
        record.warnings += choice.engine.notes
        # A search has tried its winner's steadiness.
        self._pass_accuracy(choice, judge, "rebuilt from" if replay else "built from", updating and not self._searched)

        gates = SpeedGates(self._bench, choice.engine, record)
        latency_ms = self._pass_budget(gates, 3 if updating else 1)
        if old and old.engine:
            for problem in gates.against_pin(old.pin, old.engine, self._old_runtime(old.pin)):
                self._object(problem, pinning=updating)
        if (replay or self._settings.imported) and not brief:
            record.speedup, default = candidates.against_default(self._bench, choice.engine, judge)
            ours = Trial(
                choice.route, "ok", record.loss, record.latency_ms, record.speedup, "; ".join(choice.engine.notes)
            )
            record.trials = list({trial.route: trial for trial in (*cached, default, ours) if trial}.values())
        if updating:
            pin = make_pin(record, case, choice, self._today.path, latency_ms, old.pin if old else None)
            self._new = pin, choice.engine
        return choice.engine

    def _pass_accuracy(self, choice: Choice, judge: References, origin: str, repeat: bool = False) -> None:
        record, flat = self._record, FlatColumns()
        record.route = choice.route
        tally = self._bench.accuracy(choice.engine, judge, self._case.sets, flat)
        lapse = self._bench.lapse(choice.engine, judge) if repeat and tally.passed else None
        tally = lapse or tally
        worst = self._note_losses(tally)
        record.warnings += flat.warnings()
        if not tally.passed:
            details = [*tally.details(), ("engine", f"{origin} {route_label(choice.route)}")]
            if self._old:
                details.append(("pinned", f"loss {self._old.pin.loss:.3g} ({record.pin})"))
            raise Problem(
                f"{worst}; it passed before, so {UNSTEADY}" if lapse else str(worst),
                Step("Look for an accurate route:", "--trt-tune"),
                "Add --trt-update to pin it.",
                verdict="inaccurate",
                details=[*details, ("speed", "not raced: the engine is inaccurate")],
            )
        if worst.share > auto.MARGIN:
            record.warnings.append(
                f"this engine takes {worst.share:.0%} of its tolerance, so other inputs or another device may miss it"
            )

    def _note_losses(self, tally: Tally) -> Finding:
        record, worst = self._record, tally.worst
        assert worst is not None
        record.metric, record.loss, record.threshold = worst.metric, worst.loss, worst.limit
        record.worst_samples = [
            SampleLoss(sample, f.subject, f.metric, f.loss, f.limit, f.element) for sample, f in tally.ranking
        ]
        return worst

    def _pass_budget(self, gates: SpeedGates, loads: int) -> dict[str, float]:
        if too_large := gates.footprint():
            raise too_large
        latency_ms, problem = gates.budget(loads)
        self._record.latency_ms = statistics.fmean(latency_ms.values())
        if problem:
            self._object(problem, pinning=self._settings.update and not self._record.from_pin)
        return latency_ms

    def _report_creep(self) -> None:
        record = self._record
        # One step that is not pinned is the race's own figure.
        if record.creep and record.creep.worst > GAIN and (record.creep.updates > 1 or not record.race or self._new):
            best = record.creep.best_speedup
            gain = f"; the speed-up over the default route was {best:.2f}x at best" if best and best > GAIN else ""
            over = record.creep.worst > 1 + self._case.matched.latency.max_regression
            (record.warnings if over else record.notes).append(f"creep: this engine is {record.creep}{gain}")

    def _object(self, problem: Problem, pinning: bool) -> None:
        """What becomes of a speed gate's objection."""
        if problem.verdict == "over-budget":
            raise problem
        if pinning or problem.verdict == "slower":
            self._concede(problem, can=pinning)
        elif isinstance(problem, Unraceable):
            self._record.warnings.append(problem.headline)
        else:
            self.undecided = self.undecided or problem

    def _concede(self, problem: Problem, can: bool = True) -> None:
        """Raise the problem, unless this is an update that was told to accept it."""
        if can and self._settings.update and self._settings.accept:
            self._record.accepted.append(f"{problem.verdict}: {problem.headline}")
            return
        if not any("--trt-accept" in (step.flags or "") for step in problem.steps):
            flags = (
                self._settings.accept_flags if can or self._settings.replay else "--trt-update --trt-tune --trt-accept"
            )
            problem.steps.append(Step("If this is intended, accept it:", flags))
        raise problem

    def _check_drift(self, old: Standing) -> None:
        if old.references is None:
            return
        supplied = any(part.supplied(part.items[0]) for part in self._case.sets) and "model" not in old.changes
        what = "the references that come with the samples moved" if supplied else "the model moved, not the route"
        if other := references.other_outputs(old.references, self._case):
            self._concede(Problem(f"the model moved, not the route: {other}", verdict="moved"))
            return
        tally = references.drift(self._case, self._today, old.references)
        if tally.worst is None:
            return
        if not tally.passed:
            headline = f"{what}: against the pinned references, {self._note_losses(tally)}"
            self._concede(Problem(headline, verdict="moved", details=tally.details()))
        elif self._settings.update:
            same = references.same(self._today, old.references)
            moved = "did not move" if same else f"moved within the tolerance: {tally.worst}"
            self._record.notes.append(f"the references {moved}")

    def _stale(self, old: Standing) -> Problem:
        """A plain check of a stale pin fails, and says what a replay would find."""
        problem = old.weaker(self._settings) or Problem(f"the pin no longer matches: {old.staleness}", verdict="stale")
        steps = [Step("Pin the rebuilt route:", "--trt-update --trt-replay"), Step("Or search again:", "--trt-update")]
        if "routes" in old.changes or "search" in old.changes:
            steps = [Step("Search again and pin the winner:", "--trt-update")]
        found: Problem | None
        try:
            self._renew(replay=True, brief=True)
            found = self.undecided
        except Fault as fault:
            found = Problem(str(fault), candidates.SEARCH_AGAIN, verdict=fault.status)
        except Problem as failure:
            found = failure
        record = self._record
        problem.details += [("engine", text) for text in record.warnings if text.startswith(Unraceable.WORDS)]
        if found:
            problem.details += [("replay", f"{found.verdict}: {found.headline}"), *found.details]
            renews = any("--trt-update" in (step.flags or "") for step in found.steps)
            # A search that pins nothing would leave this test red.
            own = [step for step in found.steps if renews or "--trt-" not in (step.flags or step.text)]
            steps = own if renews else [*own, Step("Search again and pin the winner:", "--trt-update")]
        else:
            speed = f"time over the pin's {record.race}" if record.race else "no slower"
            problem.details.append(("replay", f"passes: loss {record.loss:.3g}, limit {record.threshold:g}; {speed}"))
        # The pin is stale, so a plain update searches by itself.
        problem.steps = problem.steps or [
            dataclasses.replace(step, flags="--trt-update --trt-accept")
            if "--trt-accept" in (step.flags or "")
            else step
            for step in steps
        ]
        return problem

    def _no_pin(self, target: str) -> Problem:
        test = self._record.test
        others = self._store.targets(test)
        renames = [
            f"If {old} was renamed to this test, keep its pin:  {shlex.join(['pytest-gpt', 'rename', old, test])}"
            for old, _ in self._store.lookalikes(test, self._case.matched)[:3]
        ]
        return Problem(
            f"there is no pin for this test on {target}, so nothing was checked",
            *renames,
            Step("Tune and pin it:", "--trt-update"),
            f"Then commit {self._store.name(self._store.folder)}/.",
            verdict="no-pin",
            details=[
                ("expected", str(self._record.pin)),
                *([("pinned", f"only on {', '.join(others)}")] if others else []),
            ],
        )

    def _explained(self, problem: Problem) -> Problem:
        if self._old and self._old.changes:
            problem.details.append(("changed", self._old.summary()))
        if self._searched and problem.verdict in ("slower", "over-budget"):
            wider = Step('This is the best route that the search found. Widen routes=, or try routes="auto".')
            problem.steps = [wider if step.flags == "--trt-tune" else step for step in problem.steps]
        return problem

    def _pinned_references(self, old: Standing) -> References:
        assert old.references is not None
        return References(
            [old.references, *([self._today] if references.missing_from(old.references, self._case) else [])]
        )

    @cached_property
    def _today(self) -> Archive:
        path: Path = references.take(self._case, self._runtimes.worker("onnxruntime"))
        return self._stack.enter_context(Archive(path))

    def _old_runtime(self, pin: Pin) -> Worker | None:
        python, platform = self._settings.pinned_python, pin.matched.platform
        if python is None or platform.runtime == self._case.matched.platform.runtime:
            return None
        worker = self._runtimes.worker(platform.backend, python)
        try:
            found = worker.describe()[0].platform.runtime
        except Fault as fault:
            found = f"no working {platform.backend}: {fault}"
        if found != platform.runtime:
            raise Problem(
                f"--trt-pinned-python has {found}, and the pin was made with {platform.runtime}",
                f"Give the Python of an environment with {platform.runtime} and filelock.",
            )
        self._record.notes.append(f"the pinned engine raced under {platform.runtime}")
        return worker


def pin_to_check(settings: Settings, test: str, target: str) -> Pin | None:
    """The pin of a plain check, ahead of its guard. Other modes build from the model, so they read it themselves."""
    with suppress(Problem):  # The guard reports it.
        return PinStore(settings.pins, settings.root).read(test, target) if settings.mode == "check" else None
    return None


def plan(case: Case, record: Record) -> None:
    """A dry run: list the routes that a search starts with."""
    case.check_groups()
    if case.space.auto:
        record.planned = [text_of(route) for route in (case.default_route, *auto.recipes(case))]
        record.notes.append("the automatic search starts with these; the rest depends on what it measures")
        return
    record.planned = [text_of(route) for route in case.space.first_phase(case.matched.search)]
    if case.matched.search == "mixed" and len(record.planned) > 2:
        record.notes.append("this is phase 1 of the mixed search; phase 2 depends on what it measures")
