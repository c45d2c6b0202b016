"""Why one row is wrong, in words."""

from __future__ import annotations

import numpy as np

from pytest_gpt.core.problem import counted
from pytest_gpt.topk.oracle import masks
from pytest_gpt.topk.oracle.arrays import Array, show
from pytest_gpt.topk.oracle.rules import Claim
from pytest_gpt.topk.oracle.scan import misplaced

RULES = ("nan", "window", "padding", "duplicate", "count", "selection", "ties", "order", "values")
"""In the order in which they are tried."""

Broken = tuple[str, str]


def explain(claim: Claim) -> Broken | None:
    """The first rule that a claim of one row, on the host, breaks, and the values that break it."""
    row = _Row(claim)
    if claim.forbids_nan and row.has_nan:
        return "nan", f'{row.score(int(row.keys.argmax()))} is in the window, and nan="forbid"'
    if claim.rules.output == "mask":
        return _in_mask(row)
    given = claim.chosen[0].astype(np.int64)
    return _unsafe(row, given) or (None if claim.excuses_nan and row.has_nan else _misranked(row, given[: row.count]))


class _Row:
    """A window. Places count from its start."""

    def __init__(self, claim: Claim) -> None:
        self.claim, self.start, self.count = claim, int(claim.starts[0]), int(claim.counts[0])
        self.origin = 0 if claim.rules.relative and claim.rules.output != "mask" else self.start
        self.bits = claim.bits[0, self.start : int(claim.ends[0])]
        self.keys = claim.rules.keys(self.bits, claim.form)
        self.has_nan = bool((self.keys == claim.form.top).any())

    def score(self, place: int) -> str:
        return f"index {place + self.origin} (score {show(self.bits[place], self.claim.form)})"

    def selection(self, places: Array, left_out: Array) -> Broken | None:
        if not len(places) or not len(left_out):
            return None
        keys, ties = self.keys, self.claim.rules.ties
        worst, best = int(places[keys[places].argmin()]), int(left_out[keys[left_out].argmax()])
        if keys[best] > keys[worst]:
            missed = int((keys[left_out] > keys[worst]).sum())
            more = f"; {missed:,} better scores were left out" if missed > 1 else ""
            return "selection", f"{self.score(worst)} was chosen, and the better {self.score(best)} was not{more}"
        taken, passed = places[keys[places] == keys[worst]], left_out[keys[left_out] == keys[worst]]
        if len(passed) and ties in ("lowest", "highest"):
            took, owed = (taken.max(), passed[0]) if ties == "lowest" else (taken.min(), passed[-1])
            if (owed < took) == (ties == "lowest"):
                return "ties", f'{self.score(took)} was chosen over the tied {self.score(owed)}, and ties="{ties}"'
        return None


def _unsafe(row: _Row, given: Array) -> Broken | None:
    live, size, origin = given[: row.count], len(row.bits), row.origin
    holes = (live == -1) & row.claim.allows_holes
    outside = ((live < origin) | (live >= origin + size)) & ~holes
    if outside.any():
        slot = int(outside.argmax())
        if given[slot] == -1:
            return "padding", f"slot {slot} is -1, but the row has {counted(size, 'candidate')}"
        return "window", f"slot {slot} holds index {given[slot]}, outside [{origin}, {origin + size})"
    if (given[row.count :] != -1).any():
        slot = row.count + int((given[row.count :] != -1).argmax())
        why = f"the row has {counted(size, 'candidate')}" if size == row.count else f"the row's k is {row.count}"
        return "padding", f"slot {slot} holds {given[slot]}, not -1: {why}"
    uses = np.bincount(live[~holes] - origin, minlength=1)
    if uses.max() > 1:
        place = int(uses.argmax())
        first, second = np.flatnonzero(live == place + origin)[:2]
        return "duplicate", f"slots {first} and {second} both hold {row.score(place)}"
    return None


def _misranked(row: _Row, live: Array) -> Broken | None:
    claim, used = row.claim, live != -1
    places = np.where(used, live - row.origin, 0)
    left_out = np.flatnonzero(np.bincount(places[used], minlength=len(row.bits)) == 0)
    keys = row.keys[places]
    if used.all():
        if broken := row.selection(places, left_out):
            return broken
    else:
        masked = claim.rules.masked_key(claim.form)
        keys[~used], others = masked, left_out[row.keys[left_out] != masked]
        if (row.keys[others] > masked).any() or len(left_out) - len(others) < (~used).sum():
            best = row.score(int(others[row.keys[others].argmax()]))
            return "padding", f"slot {int(used.argmin())} is -1, but {best} is not masked and was left out"
    if claim.rules.sorted and (wrong := misplaced(claim, keys, places, used)).any():
        slot = int(wrong.argmax())
        pair = f"{row.score(places[slot]) if used[slot] else -1} in slot {slot} comes before"
        return "order", f"{pair} {row.score(places[slot + 1])}, and sorted={claim.rules.sorted!r}"
    if claim.value_bits is not None:
        values = claim.value_bits[0, : row.count]
        if (wrong := (values != row.bits[places]) & used).any():
            slot = int(wrong.argmax())
            return "values", f"slot {slot} has the value {show(values[slot], claim.form)} for {row.score(places[slot])}"
    return None


def _in_mask(row: _Row) -> Broken | None:
    claim, window = row.claim, slice(row.start, row.start + len(row.bits))
    if not masks.wrong_rows(claim)[0]:
        return None
    columns = np.flatnonzero(claim.chosen[0])
    if len(outside := columns[(columns < window.start) | (columns >= window.stop)]):
        return "window", f"column {outside[0]} was kept, outside [{window.start}, {window.stop})"
    kept, places = claim.chosen[0, window], columns - row.start
    left_out = ~kept
    if masks.hides(claim):
        left_out &= row.keys != claim.rules.masked_key(claim.form)
    may_be_enough = len(places) == row.count or claim.rules.ties == "keep_all"
    if may_be_enough and (broken := row.selection(places, np.flatnonzero(left_out))):
        return broken
    if claim.value_bits is not None and (wrong := (claim.value_bits[0, window] != row.bits) & kept).any():
        place = int(wrong.argmax())
        became = f"{row.score(place)} became {show(claim.value_bits[0, window][place], claim.form)}"
        if len(places) > row.count:
            became += f", and a loser must be {claim.rules.worst_score}; for another fill, return `answer != fill`"
        return "values", became
    return "count", f"the mask keeps {counted(len(places), 'score')}, not {row.count:,}"
