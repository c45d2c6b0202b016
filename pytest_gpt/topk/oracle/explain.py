"""Why one row is wrong, in words. Only that row is copied to the host."""

from __future__ import annotations

import numpy as np

from pytest_gpt.core.problem import counted
from pytest_gpt.topk.oracle.arrays import show, to_host
from pytest_gpt.topk.oracle.rules import Claim
from pytest_gpt.topk.oracle.scan import misplaced


def explain(claim: Claim, row: int) -> tuple[str, str]:
    """The first rule that the row breaks, and the values that break it."""
    rules, form = claim.rules, claim.form
    start, end = int(claim.starts[row]), int(claim.ends[row])
    given = to_host(claim.indices[row]).astype(np.int64)
    live = min(len(given), end - start)
    origin = 0 if rules.relative else start
    bits = to_host(claim.bits[row, start:end])
    keys = rules.keys(bits, form)

    def score(place: int) -> str:
        return f"index {place + origin} (score {show(bits[place], form)})"

    if claim.forbids_nan and (keys == form.top).any():
        return "nan", f'{score(int(keys.argmax()))} is in the window, and nan="forbid"'
    outside = (given[:live] < origin) | (given[:live] >= origin + len(bits))
    if outside.any():
        slot = int(outside.argmax())
        if given[slot] == -1:
            return "padding", f"slot {slot} is -1, but the row has {counted(len(bits), 'candidate')}"
        return "window", f"slot {slot} holds index {given[slot]}, outside [{origin}, {origin + len(bits)})"
    if (given[live:] != -1).any():
        slot = live + int((given[live:] != -1).argmax())
        return "padding", f"slot {slot} holds {given[slot]}, not -1: the row has {counted(live, 'candidate')}"

    places = given[:live] - origin
    uses = np.bincount(places, minlength=len(bits))
    if (uses > 1).any():
        place = int(uses.argmax())
        first, second = np.flatnonzero(places == place)[:2]
        return "duplicate", f"slots {first} and {second} both hold {score(place)}"
    chosen, left_out = keys[places], np.flatnonzero(uses == 0)
    if live and len(left_out):
        worst, best = int(places[chosen.argmin()]), int(left_out[keys[left_out].argmax()])
        if keys[best] > keys[worst]:
            missed = int((keys[left_out] > keys[worst]).sum())
            more = f"; {missed:,} better scores were left out" if missed > 1 else ""
            return "selection", f"{score(worst)} was chosen, and the better {score(best)} was not{more}"
        taken, passed = places[chosen == keys[worst]], left_out[keys[left_out] == keys[worst]]
        if len(passed) and rules.ties != "any":
            lowest = rules.ties == "lowest"
            took, owed = (taken.max(), passed[0]) if lowest else (taken.min(), passed[-1])
            if (owed < took) == lowest:
                return "ties", f'{score(took)} was chosen over the tied {score(owed)}, and ties="{rules.ties}"'
    if rules.sorted and (wrong := misplaced(claim, chosen, places)).any():
        slot = int(wrong.argmax())
        pair = f"{score(places[slot])} in slot {slot} comes before {score(places[slot + 1])}"
        return "order", f"{pair}, and sorted={rules.sorted!r}"
    if claim.value_bits is not None:
        values = to_host(claim.value_bits[row])[:live]
        if (wrong := values != bits[places]).any():
            slot = int(wrong.argmax())
            return "values", f"slot {slot} has the value {show(values[slot], form)} for {score(places[slot])}"
    raise RuntimeError(f"Row {row} was wrong and then right. Is something still writing to it? Synchronise first.")
