"""What the `pytest-gpt` command prints: a backend's knobs, a tuning cache, a pin and its history."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Mapping, Sequence

from pytest_gpt.core.routes import Knob, route_label
from pytest_gpt.limits import kinds
from pytest_gpt.report import figures
from pytest_gpt.report.history import Change, History
from pytest_gpt.report.terminal import trial_table
from pytest_gpt.report.text_table import table
from pytest_gpt.store.answers import Answers
from pytest_gpt.store.pin import Pin
from pytest_gpt.store.tuning_cache import TuningCache

CHANGE_COLUMNS = (
    "commit",
    "date",
    "status",
    "loss",
    "served ms",
    "over today's",
    "speed-up",
    "time over the pin before",
)
CHANGE_NUMBERS = (3, 4, 5, 6)


def knobs(offered: Mapping[str, Knob]) -> Iterator[str]:
    for name, knob in offered.items():
        allowed = "|".join(knob.allowed)
        if knob.is_switch:
            values = "[on|off]"
        elif allowed:
            values = f"[{allowed}]"
        else:
            values = "VALUE"
        yield f"{name}={values}  (default {knob.default})"
        if knob.help:
            yield f"    {knob.help}"


def tuning_cache(cache: TuningCache) -> Iterator[str]:
    winner = cache.winner
    bar = "not checked"
    if cache.threshold:
        bar = f"{cache.metric} < {cache.threshold:g}"
    best = "none: no route passed"
    if winner:
        best = f"{route_label(winner.route)} at {figures.number(winner.ms)} ms"
    facts = [
        ["routes", cache.expression],
        ["search", f"{cache.search}, tuner {cache.tuner_version}"],
        ["accuracy", bar],
        ["winner", best],
        ["engine", cache.engine or "-"],
    ]
    if cache.partition:
        facts.append(["subgraph", cache.partition])
    yield from table(facts)
    rows = [
        [
            "*" if row is winner else "",
            row.status,
            figures.number(max((loss for loss in row.losses.values() if loss is not None), default=None)),
            figures.number(row.ms),
            route_label(row.route),
            row.message,
        ]
        for row in cache.rows
    ]
    yield ""
    yield from table([["", "status", "loss", "ms", "route", ""], *rows], (2, 3))
    yield ""
    yield "trtexec records the last sample's loss, not the worst, so a failed row can look within the limit."


def _inputs_of(stored: Pin) -> Iterator[list[str]]:
    matched = stored.matched
    platform = matched.platform
    yield ["test", stored.test]
    yield ["platform", "; ".join(text for text in (platform.runtime, platform.device, platform.driver) if text)]
    sources = {f"model {name}".removesuffix(" default"): source for name, source in matched.model.items()}
    sources["data"] = matched.data
    if matched.holdout:
        sources["holdout"] = matched.holdout
    for label, source in sources.items():
        yield [label, f"{source.name} ({source.sha256[:12]})"]
    if matched.run:
        yield ["run", f"{matched.run}()"]


def _results_of(stored: Pin) -> Iterator[list[str]]:
    yield ["route", route_label(stored.route)]
    for text in stored.reasons:
        yield ["why", text]
    if stored.cut:
        yield ["search", "cut by --trt-budget"]
    yield ["loss", f"{stored.loss:.3g}, under {stored.matched.accuracy}"]
    for score in stored.scores:
        yield ["score", str(score)]
    yield ["served", f"{figures.number(stored.served_ms)} ms" if stored.served_ms else "-"]
    yield ["versus", str(stored.versus or "-")]
    for name, times in [("latency", stored.latency_ms), *stored.named_ms.items()]:
        yield [name, ", ".join(f"{figures.number(ms)} ms at {shape}" for shape, ms in times.items())]
    yield ["speed-up", figures.speedup(stored.speedup)]
    if stored.creep.over_best:
        yield ["creep", str(stored.creep)]
    if stored.drift.updates:
        yield ["drift", str(stored.drift)]


def _limits_of(stored: Pin) -> Iterator[list[str]]:
    """Those on time and size share a row. Accuracy's stands beside the loss."""
    limits = [limit for limit in stored.matched.limits if limit is not stored.matched.accuracy and str(limit)]
    for limit in limits:
        if not limit.names_itself:
            yield [limit.label, str(limit)]
    yield ["limits", kinds.in_words([limit for limit in limits if limit.names_itself])]


def _files_of(stored: Pin) -> Iterator[list[str]]:
    yield ["files", "in a store" if stored.in_store else "beside the pin"]
    for name, blob in stored.exported.items():
        yield ["engine", f"{blob.file}, {blob.bytes:,} bytes, exported as {name}"]
    for name, blob in stored.exported_assets.items():
        yield ["asset", f"{blob.file}, {blob.bytes:,} bytes, exported as {name}"]
    for text in stored.accepted:
        yield ["accepted", text]


def pin(stored: Pin) -> Iterator[str]:
    yield from table([*_inputs_of(stored), *_results_of(stored), *_limits_of(stored), *_files_of(stored)])
    if stored.trials:
        yield ""
        yield from trial_table(stored.trials, stored.route, "trials")


def pins(stored: Sequence[Pin]) -> list[str]:
    rows = [
        [
            one.test,
            one.target,
            figures.number(one.loss),
            figures.number(_mean_ms(one)),
            figures.number(one.served_ms),
            figures.versus_speedup(one.versus),
            figures.speedup(one.speedup),
            figures.number(sum(blob.bytes for blob in one.engine) / 1e6),
            route_label(one.route),
        ]
        for one in stored
    ]
    head = ["test", "target", "loss", "ms", "served ms", "over today's", "speed-up", "MB", "route"]
    return table([head, *rows], (2, 3, 4, 5, 6, 7))


def _mean_ms(stored: Pin) -> float | None:
    if not stored.latency_ms:
        return None
    return statistics.fmean(stored.latency_ms.values())


def answers(pinned: Answers) -> list[str]:
    rows = [[case, *digests.split()] for case, digests in pinned.cases.items()]
    return [f"{pinned.test} on {pinned.target}", "", *table([["case", "inputs", "answer"], *rows])]


def history(found: History) -> Iterator[str]:
    yield found.title
    yield ""
    head, *rows = table(
        [[*CHANGE_COLUMNS, ""], *([*change_cells(one), one.subject] for one in found.changes)], CHANGE_NUMBERS
    )
    yield head
    for change, row in zip(found.changes, rows, strict=True):
        yield row
        yield from (f"  {label:<8}  {text}" for label, text in change_lines(change))
    for gap in found.gaps:
        yield ""
        yield f"Partial: {gap}"


def change_cells(change: Change) -> list[str]:
    race = change.race
    ratio = "-"
    if race:
        ratio = f"{race.value:.2f} ({race.low:.2f}-{race.high:.2f})"
    return [
        change.label,
        change.date[:10] or "-",
        change.status,
        figures.number(change.loss),
        figures.number(change.served_ms),
        figures.versus_speedup(change.versus),
        figures.speedup(change.speedup),
        ratio,
    ]


def change_lines(change: Change) -> Iterator[tuple[str, str]]:
    if change.route is not None:
        yield "route", route_label(change.route)
    if change.renamed_from:
        yield "renamed", f"from {change.renamed_from}"
    for label, texts in (("weaker", change.weaker), ("accepted", change.accepted), ("changed", change.changes)):
        yield from ((label, text) for text in texts)
