"""A case's inputs. They depend on the case, the options and the seed, and not on which other cases run."""

from __future__ import annotations

import functools
import zlib
from dataclasses import replace
from itertools import zip_longest

import numpy as np

from pytest_gpt.topk.cases import hints, plan, schedules
from pytest_gpt.topk.cases.families import MASKED, VALUES, Draw, Recipe, overflow, scores_of
from pytest_gpt.topk.cases.inputs import Inputs
from pytest_gpt.topk.cases.plan import Case
from pytest_gpt.topk.cases.suite import Suite
from pytest_gpt.topk.oracle.arrays import FORMATS, Array

# Which recipes of each family go into the shorter mixes. Their number is odd, so no row meets its twin in a block.
_MIXES = {
    "ties": {"plateau": (0, 2, 4), "normal": (0,), "few_values": (0,), "zeros": (0,), "constant": (0,), "nans": (3,)}
    | {"infinities": (0,), "coarse": (5,), "ulp": (0,)},
    "edges": {"placement": (0, 3), "plateau": (0, 7), "normal": (0,)},
    "pool": {"placement": (8, 4, 9), "normal": (0,), "plateau": (0,)},
}


def generator(seed: int, name: str) -> np.random.Generator:
    return np.random.default_rng([seed, zlib.crc32(name.encode())])


def build(case: Case, suite: Suite, hint: str | None, with_ks: bool = False) -> Inputs:
    """`hint` is the kind of hint to add. A large batch repeats its rows, after an odd number of distinct ones."""
    if case.values != "pool":
        return _drawn(case, suite, hint, with_ks)
    window, rows = ("full", schedules.LONG) if case.window == "full" else ("pool", schedules.LONG + schedules.SHORT)
    pool = _pool(Case("pool", case.k, case.dtype, rows, case.width, "pool", window), suite, hint, with_ks)
    if case.layout == "aliased":
        return replace(pool.take(np.arange(case.rows) % rows), layout=case.layout)
    batch = pool.take(schedules.order(case.window, case.rows))
    return _with_unlimited_rows(batch) if case.family == "unlimited_k" else batch


def _drawn(case: Case, suite: Suite, hint: str | None, with_ks: bool) -> Inputs:
    rng, form = generator(suite.seed, case.name), FORMATS[case.dtype]
    recipes = _recipes(case, suite)
    distinct = case.rows if case.window == "edges" else min(case.rows, max(len(recipes), 31) | 1)
    if case.values == "mixed" and distinct < len(recipes):
        first = zlib.crc32(case.name.encode()) % len(recipes)
        recipes = recipes[first:] + recipes[:first]
    starts, lengths = _windows(case, suite, distinct, rng)
    ks = _ks(case, distinct) if with_ks else np.full(distinct, case.k)
    poisons = _poisons(case, suite)
    ranks = np.empty((distinct, case.width), form.storage)
    for row, (start, length, k) in enumerate(zip(starts.tolist(), lengths.tolist(), ks.tolist(), strict=True)):
        ranks[row] = poisons[row % len(poisons)]
        if length > 0:
            ranks[row, start : start + length] = recipes[row % len(recipes)](Draw(rng, form, length, min(k, length)))
    inputs = Inputs(
        scores_of(ranks, form, suite.rules.largest),
        case.k,
        lengths if "lengths" in case.needs else None,
        starts if "starts" in case.needs else None,
        layout=case.layout,
        ks=ks if with_ks else None,
    )
    if hint:
        inputs = replace(inputs, hint=hints.hints(hint, inputs, suite.rules, rng))
    return inputs if distinct == case.rows else inputs.take(np.arange(case.rows) % distinct)


_pool = functools.lru_cache(maxsize=2)(_drawn)


def _ks(case: Case, rows: int) -> Array:
    """Over half of the rows have the full k. Which they are differs from case to case."""
    k = case.k
    cycle = np.array([k, 1, k, k // 2, k, k - 1, k, k // 8 + 1, k, k, min(2, k)]).clip(1)
    return np.resize(np.roll(cycle, zlib.crc32(case.name.encode()) % len(cycle)), rows)


def _with_unlimited_rows(batch: Inputs) -> Inputs:
    """A sampler's request without a top-k has the width as its k. Such rows come in runs, as short ones do."""
    distinct, order = len(batch.scores), np.arange(batch.rows) if batch.order is None else batch.order
    twice = replace(batch, order=None).take(np.arange(2 * distinct) % distinct).dense()
    assert batch.ks is not None
    ks = np.concatenate([batch.ks, np.full(distinct, batch.width)])
    limited = schedules.long_rows("mixed_runs", batch.rows)
    return replace(twice, k=batch.width, ks=ks, hint=None).take(order + distinct * ~limited)


def _recipes(case: Case, suite: Suite) -> list[Recipe]:
    if case.values == "overflow":
        return overflow(case.capacity)
    if case.values == "masked":
        return MASKED
    if case.values in VALUES:
        return VALUES[case.values]
    allowed = plan.value_families(suite, case.dtype)
    if case.values == "mixed":
        families = [VALUES[name] for name in allowed]
    else:
        mix = _MIXES[case.values]
        families = [[VALUES[name][place] for place in places] for name, places in mix.items() if name in allowed]
    return [recipe for turn in zip_longest(*families) for recipe in turn if recipe] or VALUES["normal"]


def _poisons(case: Case, suite: Suite) -> list[int]:
    """Ranks for the columns outside a window: ones that would win, and one that ties with a plateau."""
    form, allowed = FORMATS[case.dtype], plan.value_families(suite, case.dtype)
    draw = Draw(generator(0, ""), form, 1, 1)
    poisons = [draw.most, form.inf if "infinities" in allowed else draw.most, draw.middle()]
    return [*poisons, form.top if "nans" in allowed else draw.most]


def _windows(case: Case, suite: Suite, rows: int, rng: np.random.Generator) -> tuple[Array, Array]:
    k, width, row = case.k, case.width, np.arange(rows)
    starts, lengths = np.zeros(rows, np.int64), np.full(rows, width)
    if case.window in ("short", "short_windows"):
        lengths = np.resize([k - 1, 0, k + 1, 1, k, k // 2, width], rows)
    elif case.window == "edges":
        lengths = np.resize([size + shift for size in plan.edges(suite) for shift in (-1, 0, 1)], rows)
    elif case.window == "trimmed":
        lengths = width - np.resize([1, 2, 3, 5, 31, 63, 129], rows)
    elif case.window == "bimodal":
        lengths = np.where(row % 10 == 1, width, rng.integers(k, max(width // 32, k + 8), rows))
    elif case.window in ("ragged", "windows"):
        lengths = rng.integers(k, width, rows, endpoint=True)
    elif case.window == "pool":
        lengths = schedules.lengths(k, width).clip(k if "padding" in suite.skip else 0)
    elif case.window == "negative":
        lengths = np.resize([-1, width, suite.min_length, k + 1, max(-k, suite.min_length), 0, width - 1], rows)
    lengths = np.clip(lengths, suite.min_length, width)
    if case.window == "starts":
        starts = np.where(row % 2, np.minimum(row, width), rng.integers(0, width, rows, endpoint=True))
        starts = np.minimum(starts, width - suite.min_length)
        lengths = width - starts
    elif "starts" in case.needs:
        starts = rng.integers(0, width - lengths, endpoint=True)
    return starts, lengths
