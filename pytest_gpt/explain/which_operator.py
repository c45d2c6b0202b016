"""Which operator takes the time, and what differs from the pinned engine."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from pytest_gpt.core.explanation import Explanation, OperatorChange
from pytest_gpt.core.routes import of_part
from pytest_gpt.core.verdicts import Timing
from pytest_gpt.explain import changes, profiles
from pytest_gpt.explain.findings import Findings
from pytest_gpt.explain.matching import Matched, ModelNames
from pytest_gpt.explain.profiles import Side
from pytest_gpt.explain.subject import Subject
from pytest_gpt.limits.bench import Timed
from pytest_gpt.models.onnx import onnx_files
from pytest_gpt.models.source import ONNX
from pytest_gpt.worker import locks
from pytest_gpt.workloads.traffic import CallMix, WeightedCall

_NO_COMPARISON = "the operators are not compared with the pinned engine's"
_NO_PRECISION = "the profiler tells no operator's precision, so a fallback to fp32 shows only as a slowdown"


def explain_operators(subject: Subject, found: Findings) -> None:
    """Add the operators' times to the findings, beside the pinned engine's if there is one."""
    label, replay = _slowest(subject)
    rows: list[OperatorChange] = []
    with locks.timing(subject.bench.worker):
        sides = _time_calls(subject, found, replay)
        for part in dict.fromkeys(step.part for step in replay):
            lack = f"the part {part} is not profiled" if part else "the engine is not profiled"
            with found.attempt(lack):
                steps = [step for step in replay if step.part == part]
                rows += _of_part(subject, found, sides, steps, 1 / len(replay))
    if _is_the_pinned_engine(subject):
        rows = [replace(row, pinned_ms=row.ms) for row in rows]
    worst_first = sorted(rows, key=lambda row: (not row.worse, -row.extra_ms, -row.ms))
    found.set(operators=worst_first, operators_at=label, explained=_share_explained(found.explanation, rows))


def _is_the_pinned_engine(subject: Subject) -> bool:
    """Whether it has the pinned engine's bytes and runtime, so that there is nothing to compare."""
    assert subject.engine is not None
    if subject.pinned is None or subject.pinned_worker:
        return False
    return subject.pinned.identity == subject.engine.identity


def _time_calls(subject: Subject, found: Findings, steps: Sequence[WeightedCall]) -> list[Side]:
    """Time whole calls, and return the sides to profile: the engine, and the pinned one if that differs and runs."""
    assert subject.engine is not None
    bench = subject.bench
    own = (bench.worker, subject.engine)
    if subject.pinned and not _is_the_pinned_engine(subject):
        with found.attempt(_NO_COMPARISON):
            both = [own, (subject.pinned_worker or bench.worker, subject.pinned)]
            ours, theirs = profiles.call_times(bench.workload, both, steps)
            found.set(call_ms=ours, pinned_call_ms=theirs)
            return both
    (ours,) = profiles.call_times(bench.workload, [own], steps)
    found.set(call_ms=ours)
    return [own]


def _share_explained(explanation: Explanation, rows: Sequence[OperatorChange]) -> float | None:
    """How much of a call's slowdown is in the operators that changed. None if it is no slower."""
    ours = explanation.call_ms
    theirs = explanation.pinned_call_ms
    if not ours or not theirs or ours <= theirs * (1 + changes.SAME_SPEED):
        return None
    if all(row.pinned_ms is None for row in rows):
        return None
    accounted = sum(row.extra_ms for row in rows if row.change)
    return min(max(accounted / (ours - theirs), 0.0), 1.0)


def _slowest(subject: Subject) -> tuple[str, CallMix]:
    """Where the worst race or budget was decided."""
    figures, bench = subject.figures, subject.bench
    races = {"": figures.race, **figures.races}
    budgets = {"": figures.budget, **figures.budgets}
    judged = [(name, one) for name, one in (*races.items(), *budgets.items()) if one]
    name, worst = max(judged, key=lambda entry: Timing(entry[1].verdict).severity, default=("", None))
    traffic = bench.workload.traffic_for(Timed(name))
    known = {**traffic.every, **traffic.by_shape}
    if worst and worst.shape in known:
        return worst.shape, known[worst.shape]
    # Without a verdict it is the slowest shape that was timed, or else the largest.
    timed = [shape for shape in figures.shape_ms if shape in known]
    label = max(timed, key=figures.shape_ms.__getitem__, default=list(traffic.by_shape)[-1])
    return label, known[label]


def _of_part(
    subject: Subject, found: Findings, sides: Sequence[Side], steps: Sequence[WeightedCall], share: float
) -> list[OperatorChange]:
    """Profile the steps of one part. Each gets this `share` of the time for profiling."""
    part = steps[0].part
    names = ModelNames()
    advice = subject.bench.worker.describe().profile_advice
    hint = f"; {advice}" if advice else ""
    with found.attempt("the operators are not matched to the model's layers"):
        names = _names(subject, part)

    def profiled(some: Sequence[Side]) -> list[list[Matched]]:
        matched: list[list[Matched]] = [[] for _ in some]
        for step in steps:
            by_side = profiles.operator_times(subject.bench.workload, some, step, share)
            for own, profile in zip(matched, by_side, strict=True):
                own.extend(names.match(profile))
        if any(one.unplaced for own in matched for one in own):
            found.gap("the profiler names no node for some products, so each counts toward the layer before it" + hint)
        return matched

    rows = None
    if len(sides) > 1:
        with found.attempt(_NO_COMPARISON):
            both = profiled(sides)
            rows = changes.compared(*both)
            if not all(any(one.operator.precision for one in profile) for profile in both):
                found.gap(_NO_PRECISION + hint)
    if rows is None:
        rows = changes.alone(profiled(sides[:1])[0])
    return [replace(row, name=of_part(part, row.name), layer=of_part(part, row.layer)) for row in rows]


def _names(subject: Subject, part: str) -> ModelNames:
    """The names in a part's model. Without a model, those in its engine, if that is an ONNX graph."""
    assert subject.engine is not None
    graph = subject.graph(part)
    path = graph.path if graph else subject.engine.split()[part].paths[0]
    if path.suffix.lower() == f".{ONNX}":
        source = onnx_files.read_graph(path, path.name).graph
        onnx_files.sort_nodes(source)
        return ModelNames.of_graph(source)
    if graph is None:
        return ModelNames()
    return ModelNames.of_modules(graph.node_names)
