"""The whole page: a row for each guard, worst first, then a section for each guard and each top-k grid."""

from __future__ import annotations

from collections.abc import Sequence
from xml.etree import ElementTree

from pytest_gpt import __version__
from pytest_gpt.core.problem import counted
from pytest_gpt.core.verdicts import Status
from pytest_gpt.guard.record import Record
from pytest_gpt.report import figures
from pytest_gpt.report.html import guard, heat_map
from pytest_gpt.report.html.markup import Child, badge, table, tag
from pytest_gpt.report.html.style import CSS
from pytest_gpt.report.run import NOTHING_RAN, Run, status_of, totals_of, worst_first

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def document(run: Run) -> str:
    records = worst_first(run.records)
    parts = [tag("header", tag("h1", "pytest-gpt"), tag("p", _totals(run, records), id="totals"))]
    parts += [tag("p", badge(Status.FAILED, str(orphan)), class_="caveat") for orphan in run.orphans]
    parts += [tag("p", badge(Status.WAIVED, caveat), class_="caveat") for caveat in run.caveats]
    if records:
        parts.append(_overview(records))
    parts += [guard.section(record, f"guard-{number}") for number, record in enumerate(records, 1)]
    parts += [heat_map.section(test, grid) for test, grid in run.grids]
    return whole(f"pytest-gpt: {totals_of(records) or 'no guard ran'}", *parts)


def _totals(run: Run, records: Sequence[Record]) -> str:
    guards = f"Guards: {totals_of(records)}." if records else NOTHING_RAN
    if not run.grids:
        return guards
    grids = counted(len(run.grids), "grid")
    missed = sum(bool(grid.missed) for _, grid in run.grids)
    if missed:
        grids += f", {missed} too slow"
    return f"{guards} Top-k: {grids}."


def whole(title: str, *parts: Child) -> str:
    """A page of these parts, as one file that runs no script and makes no request."""
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        tag("style", CSS),
    )
    footer = tag("footer", f"pytest-gpt {__version__}. A dash is a figure that was not measured.", class_="quiet")
    page = tag("html", head, tag("body", tag("main", *parts, footer)), lang="en")
    return f"<!doctype html>\n{ElementTree.tostring(page, encoding='unicode', method='html')}\n"


def _overview(records: Sequence[Record]) -> ElementTree.Element:
    head = ["result", "verdict", "test", *figures.COLUMNS]
    rows: list[list[Child]] = [
        [
            badge(status_of(record)),
            record.verdict,
            tag("a", record.test, href=f"#guard-{number}"),
            *figures.columns(record),
        ]
        for number, record in enumerate(records, 1)
    ]
    return tag("section", table(head, rows, figures.numeric_after(3)), id="overview")
