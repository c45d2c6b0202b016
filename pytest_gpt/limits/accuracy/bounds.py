"""What a set of samples shows about others like them: the share within a tolerance, and a score's drop."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from pytest_gpt.core.arrays import Array
from pytest_gpt.core.text import to_digits

RISK = 0.05
"""That a share is less than a holdout has shown."""
_DRAWS = 20_000


def fewest_samples(share: float) -> int:
    """How many it takes to show a share, if none misses."""
    return math.ceil(math.log(RISK) / math.log(share))


def most_misses(count: int, share: float) -> int:
    """With how many misses so many samples still show a share, by the exact binomial test. -1 if they are too few."""
    return int((_chances_of_at_most(count - 1, count, share) <= RISK).sum()) - 1


def share_shown(count: int, misses: int) -> float:
    """The greatest share that so many samples show: Clopper and Pearson's lower bound."""
    low, high = 0.0, 1.0
    while high - low > 1e-9:
        middle = (low + high) / 2
        if _chances_of_at_most(misses, count, middle)[-1] <= RISK:
            low = middle
        else:
            high = middle
    return low


def as_percent(share: float) -> str:
    """With two digits of what it lacks to 100%."""
    return f"{100 - to_digits(100 * (1 - share), 2):g}%"


def _chances_of_at_most(misses: int, count: int, share: float) -> Array:
    """For 0 to `misses` misses among `count` samples, each of which passes with the chance `share`."""
    missed = np.arange(misses + 1)
    log_choices = np.cumsum(np.log(np.append(1, (count - missed[:-1]) / missed[1:])))
    return np.cumsum(np.exp(log_choices + missed * math.log1p(-share) + (count - missed) * math.log(share)))


def drop_by_chance(effects: Sequence[float], unseen: float) -> tuple[Array, Array]:
    """Draws of how far a score's true drop is from the measured one: for its lower bound, and for its upper.

    `effects` are the parts of the drop that come from independent rows. Each gets a random weight, as in a Bayesian
    bootstrap. That alone would trust a set in which few rows differ, so the upper bound also counts one more row,
    whose effect is `unseen`. For rows that are right or wrong, that makes it the exact Poisson bound.
    """
    rng = np.random.RandomState(0)  # Its stream never changes, so neither does a verdict.
    weights = -np.log1p(-(np.arange(_DRAWS) + 0.5) / _DRAWS)  # Exponential, and evenly spread.
    moves = np.zeros(_DRAWS)
    for effect in sorted(effects):
        if effect:
            moves += effect * (rng.permutation(weights) - 1)
    return moves, moves + unseen * weights
