"""The page's section on one guard."""

from __future__ import annotations

from collections.abc import Iterator
from xml.etree.ElementTree import Element

from pytest_gpt.core.problem import counted
from pytest_gpt.core.routes import route_label
from pytest_gpt.core.trials import Trial
from pytest_gpt.core.verdicts import DID_NOT_RUN, Status, Verdict
from pytest_gpt.guard.record import Record
from pytest_gpt.limits.figures import SampleLoss
from pytest_gpt.report import figures
from pytest_gpt.report.html import explanation, interval, scatter
from pytest_gpt.report.html.markup import Child, badge, table, tag
from pytest_gpt.report.run import full_message, remarks, status_of

_MOST_OPEN = 24


def section(record: Record, anchor: str) -> Element:
    platform = record.platform
    where = [platform.runtime, platform.device, platform.driver] if platform else []
    labelled = [(name, text) for name, text in remarks(record) if name not in ("budget", "size", "race")]
    beside = [
        interval.race(record.race) if record.race else None,
        interval.budget(record.budget) if record.budget else None,
        *(interval.race(race, name) for name, race in record.races.items()),
        *(interval.budget(budget, name) for name, budget in record.budgets.items()),
        tag("h3", "Gates"),
        table([], ([gate.name, badge(gate.status), gate.message] for gate in record.gates)),
    ]
    return tag(
        "section",
        tag("h2", badge(status_of(record)), " ", record.test),
        tag("p", " · ".join(filter(None, [record.mode, *where])), class_="quiet"),
        tag("pre", full_message(record), class_="why") if record.message else None,
        explanation.section(record.explanation) if record.explanation else None,
        tag("div", scatter.figure(record), tag("div", *beside), class_="columns"),
        tag("dl", *(part for name, text in labelled for part in (tag("dt", name), _remark(name, text)))),
        _samples(record),
        _routes(record),
        id=anchor,
        class_="guard",
    )


def _remark(name: str, text: str) -> Element:
    return tag("dd", _knobs(text) if name == "route" else text)


def _knobs(route: str) -> Element:
    """A line may break between knobs, but not after a knob's dash."""
    return tag("code", *(part for knob in route.split() for part in (tag("span", knob), " ")))


def _samples(record: Record) -> Element | None:
    if not record.worst_samples:
        return None
    head = ["sample", "output", "loss", "limit", "share of the limit", "worst element"]
    rows: list[list[Child]] = [
        [s.sample, s.subject, figures.measured_loss(s.loss), f"{s.limit:g} {s.metric}", _share(s), s.element]
        for s in record.worst_samples
    ]
    return tag("details", tag("summary", "Worst samples"), table(head, rows, (2,)), open="", class_="samples")


def _share(sample: SampleLoss) -> Element:
    if sample.loss is None or (sample.loss and sample.loss >= sample.limit):
        return badge(Status.FAILED, "over")
    share = max(sample.loss / sample.limit, 0) if sample.limit else 0
    return tag("span", tag("span", tag("span", style=f"width:{share:.0%}"), class_="bar"), f" {share:.0%}")


def _routes(record: Record) -> Element | None:
    if not record.trials:
        return None
    tokens = [trial.route.split() for trial in record.trials]
    shared = [token for token in tokens[0] if len(tokens) > 1 and all(token in other for other in tokens)]
    rows = [[str(number), *_route(record, trial, shared)] for number, trial in enumerate(record.trials, 1)]
    return tag(
        "details",
        tag("summary", counted(len(rows), "route") + (", as pinned" if record.from_pin else "")),
        tag("p", "All with ", _knobs(" ".join(shared)), class_="quiet") if shared else None,
        tag(
            "p", "Each time is of its own moment in the sweep; compare the speed-ups, which are paired.", class_="quiet"
        )
        if len(rows) > 1
        else None,
        table(["#", "status", "loss", "ms", "speed-up", "route"], rows, (0, 2, 3, 4)),
        class_="routes",
        **({"open": ""} if len(rows) <= _MOST_OPEN else {}),
    )


def _route(record: Record, trial: Trial, shared: list[str]) -> Iterator[Child]:
    roles = [scatter.chosen_word(record)] if trial.route == record.route else []
    roles += ["pin"] if record.pinned and trial.route == record.pinned.route else []
    yield badge(Status.PASSED if trial.status is Verdict.OK else Status.FAILED, trial.status)
    ran = trial.status not in DID_NOT_RUN
    yield figures.measured_loss(trial.loss) if ran else "-"
    yield figures.number(trial.latency_ms)
    yield figures.speedup(trial.speedup)
    own = " ".join(token for token in trial.route.split() if token not in shared)
    yield tag(
        "div",
        _knobs(route_label(own)),
        tag("strong", f"◇ {', '.join(roles)}") if roles else None,
        tag("div", trial.message, class_="quiet") if trial.message else None,
        tag("details", tag("summary", "log"), tag("pre", trial.log)) if trial.log and not ran else None,
    )
