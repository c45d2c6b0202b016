"""The page's section on one guard."""

from __future__ import annotations

from collections.abc import Iterator
from xml.etree.ElementTree import Element

from pytest_gpt.core.problem import counted
from pytest_gpt.core.trials import Trial
from pytest_gpt.core.verdicts import DID_NOT_RUN, Status, Verdict
from pytest_gpt.guard.record import Record
from pytest_gpt.limits.figures import SampleLoss
from pytest_gpt.report import figures
from pytest_gpt.report.html import explanation, interval, scatter
from pytest_gpt.report.html.markup import Child, badge, table, tag
from pytest_gpt.report.run import full_message, remarks, status_of

_MOST_OPEN = 24
"""A table of more routes starts folded."""
_PAIRED = "Each time is of its own moment in the sweep; compare the speed-ups, which are paired."


def section(record: Record, anchor: str) -> Element:
    parts: list[Child] = [tag("h2", badge(status_of(record)), " ", record.test), _mode_and_platform(record)]
    if record.message:
        parts.append(tag("pre", full_message(record), class_="why"))
    if record.explanation:
        parts.append(explanation.section(record.explanation))
    gates = table([], ([gate.name, badge(gate.status), gate.message] for gate in record.gates))
    beside = tag("div", *_intervals(record), tag("h3", "Gates"), gates)
    parts.append(tag("div", scatter.figure(record), beside, class_="columns"))
    parts += [_remarks(record), _samples(record), _routes(record)]
    return tag("section", *parts, id=anchor, class_="guard")


def _mode_and_platform(record: Record) -> Element:
    facts = [record.mode]
    if record.platform:
        facts += [record.platform.runtime, record.platform.device, record.platform.driver]
    return tag("p", " · ".join(fact for fact in facts if fact), class_="quiet")


def _intervals(record: Record) -> Iterator[Element]:
    """A drawing of each race and each budget."""
    if record.race:
        yield interval.race(record.race)
    if record.budget:
        yield interval.budget(record.budget)
    for name, race in record.races.items():
        yield interval.race(race, name)
    for name, budget in record.budgets.items():
        yield interval.budget(budget, name)


def _remarks(record: Record) -> Element:
    entries = []
    for remark in remarks(record):
        if remark.is_drawn:
            continue
        shown = _knobs(remark.text) if remark.is_route else remark.text
        entries += [tag("dt", remark.label), tag("dd", shown)]
    return tag("dl", *entries)


def _knobs(route: str) -> Element:
    """A route as code, in which a line may break between knobs but not after a knob's dash."""
    parts: list[Child] = []
    for knob in route.split():
        parts += [tag("span", knob), " "]
    return tag("code", *parts)


def _samples(record: Record) -> Element | None:
    if not record.worst_samples:
        return None
    head = ["sample", "output", "loss", "limit", "share of the limit", "worst element"]
    rows: list[list[Child]] = []
    for one in record.worst_samples:
        loss = figures.measured_loss(one.loss)
        rows.append([one.sample, one.subject, loss, f"{one.limit:g} {one.metric}", _share(one), one.element])
    return tag("details", tag("summary", "Worst samples"), table(head, rows, (2,)), open="", class_="samples")


def _share(sample: SampleLoss) -> Element:
    if sample.loss is None or (sample.loss and sample.loss >= sample.limit):
        return badge(Status.FAILED, "over")
    share = 0.0
    if sample.limit:
        share = max(sample.loss / sample.limit, 0)
    return tag("span", tag("span", tag("span", style=f"width:{share:.0%}"), class_="bar"), f" {share:.0%}")


def _routes(record: Record) -> Element | None:
    if not record.trials:
        return None
    summary = counted(len(record.trials), "route")
    if record.from_pin:
        summary += ", as pinned"
    parts = [tag("summary", summary)]
    shared = figures.shared_knobs(record.trials)
    if shared:
        parts.append(tag("p", "All with ", _knobs(" ".join(shared)), class_="quiet"))
    if len(record.trials) > 1:
        parts.append(tag("p", _PAIRED, class_="quiet"))
    shown = zip(record.trials, figures.own_knobs(record.trials), strict=True)
    rows = [[str(number), *_trial_cells(record, trial, knobs)] for number, (trial, knobs) in enumerate(shown, 1)]
    head = ["#", "status", "loss", "ms", "speed-up", figures.route_heading(record.trials)]
    parts.append(table(head, rows, (0, 2, 3, 4)))
    details = tag("details", *parts, class_="routes")
    if len(rows) <= _MOST_OPEN:
        details.set("open", "")
    return details


def _trial_cells(record: Record, trial: Trial, knobs: str) -> list[Child]:
    status = Status.PASSED if trial.status is Verdict.OK else Status.FAILED
    ran = trial.status not in DID_NOT_RUN
    loss = figures.measured_loss(trial.loss) if ran else "-"
    about = [_knobs(knobs)]
    roles = []
    if trial.route == record.route:
        roles.append(scatter.chosen_word(record))
    if record.pinned and trial.route == record.pinned.route:
        roles.append("pin")
    if roles:
        about.append(tag("strong", f"◇ {', '.join(roles)}"))
    if trial.message:
        about.append(tag("div", trial.message, class_="quiet"))
    if trial.log and not ran:
        about.append(tag("details", tag("summary", "log"), tag("pre", trial.log)))
    times = [figures.number(trial.latency_ms), figures.speedup(trial.speedup)]
    return [badge(status, trial.status), loss, *times, tag("div", *about)]
