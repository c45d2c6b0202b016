"""Which operator takes the time, and what differs from the pinned engine."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from pytest_gpt.core.explanation import OperatorChange
from pytest_gpt.core.routes import of_part
from pytest_gpt.core.verdicts import Timing
from pytest_gpt.explain import changes, profiles
from pytest_gpt.explain.findings import Findings
from pytest_gpt.explain.matching import Matched, Names
from pytest_gpt.explain.profiles import Side
from pytest_gpt.explain.subject import Subject
from pytest_gpt.models.onnx import onnx_files
from pytest_gpt.models.source import ONNX
from pytest_gpt.worker import locks
from pytest_gpt.workloads.traffic import Replay, Step

_NO_COMPARISON = "the operators are not compared with the pinned engine's"
_NO_PRECISION = "the profiler tells no operator's precision, so a fallback to fp32 shows only as a slowdown"


def explain_operators(subject: Subject, found: Findings) -> None:
    bench, workload = subject.bench, subject.bench.workload
    assert subject.engine is not None
    label, replay = _slowest(subject)
    sides: list[Side] = [(bench.worker, subject.engine)]
    same = (
        subject.pinned is not None and subject.pinned.identity == subject.engine.identity and not subject.pinned_worker
    )
    rows: list[OperatorChange] = []
    with locks.timing(bench.worker):
        if subject.pinned and not same:
            with found.attempt(_NO_COMPARISON):
                both = [*sides, (subject.pinned_worker or bench.worker, subject.pinned)]
                ours, theirs = profiles.call_times(workload, both, replay)
                found.set(call_ms=ours, pinned_call_ms=theirs)
                sides = both
        if len(sides) == 1:
            found.set(call_ms=profiles.call_times(workload, sides, replay)[0])
        for part in dict.fromkeys(step.part for step in replay):
            with found.attempt(f"the part {part} is not profiled" if part else "the engine is not profiled"):
                steps = [step for step in replay if step.part == part]
                rows += _of_part(subject, found, sides, steps, 1 / len(replay))
    rows = [replace(row, pinned_ms=row.ms) for row in rows] if same else rows
    found.set(operators=sorted(rows, key=lambda row: (not row.worse, -row.extra_ms, -row.ms)), operators_at=label)
    ours_ms, theirs_ms = found.explanation.call_ms, found.explanation.pinned_call_ms
    if (
        ours_ms
        and theirs_ms
        and ours_ms > theirs_ms * (1 + changes.SAME_SPEED)
        and any(row.pinned_ms is not None for row in rows)
    ):
        accounted = sum(row.extra_ms for row in rows if row.change)
        found.set(explained=min(max(accounted / (ours_ms - theirs_ms), 0.0), 1.0))


def _slowest(subject: Subject) -> tuple[str, Replay]:
    """Where the worst race or budget was decided."""
    figures, bench = subject.figures, subject.bench
    races, budgets = {"": figures.race, **figures.races}, {"": figures.budget, **figures.budgets}
    judged = [(name, one) for name, one in (*races.items(), *budgets.items()) if one]
    name, worst = max(judged, key=lambda entry: Timing(entry[1].verdict).severity, default=("", None))
    traffic = bench.timing(name).traffic
    known = {**traffic.every, **traffic.by_shape}
    timed = [shape for shape in sorted(figures.shape_ms, key=figures.shape_ms.__getitem__) if shape in known]
    label = worst.shape if worst and worst.shape in known else [*traffic.by_shape, *timed][-1]
    return label, known[label]


def _of_part(
    subject: Subject, found: Findings, sides: Sequence[Side], steps: Sequence[Step], share: float
) -> list[OperatorChange]:
    part, names = steps[0].part, Names()
    advice = subject.bench.worker.describe().profile_advice
    hint = f"; {advice}" if advice else ""
    with found.attempt("the operators are not matched to the model's layers"):
        names = _names(subject, part)

    def profiled(some: Sequence[Side]) -> list[list[Matched]]:
        by_step = [profiles.operator_times(subject.bench.workload, some, step, share) for step in steps]
        matched = [[one for step in by_step for one in names.match(step[side])] for side in range(len(some))]
        if any(one.unplaced for profile in matched for one in profile):
            found.gap("the profiler names no node for some products, so each counts toward the layer before it" + hint)
        return matched

    rows = None
    if len(sides) > 1:
        with found.attempt(_NO_COMPARISON):
            both = profiled(sides)
            rows = changes.compared(*both)
            if not all(any(one.timed.operator.precision for one in profile) for profile in both):
                found.gap(_NO_PRECISION + hint)
    if rows is None:
        rows = changes.alone(profiled(sides[:1])[0])
    return [replace(row, name=of_part(part, row.name), layer=of_part(part, row.layer)) for row in rows]


def _names(subject: Subject, part: str) -> Names:
    """Without a model, an engine that is an ONNX graph has names of its own."""
    assert subject.engine is not None
    graph = subject.graph(part)
    path = graph.path if graph else subject.engine.split()[part].files[0]
    if path.suffix.lower() == f".{ONNX}":
        source = onnx_files.read_graph(path, path.name).graph
        onnx_files.sort_nodes(source)
        return Names.of_graph(source)
    return Names.of_modules(graph.node_names if graph else [])
