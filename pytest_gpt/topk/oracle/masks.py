"""Which rows of a mask are wrong, a block of rows at a time. For NumPy and any PyTorch device."""

from __future__ import annotations

import numpy as np

from pytest_gpt.topk.oracle import arrays
from pytest_gpt.topk.oracle.arrays import Array
from pytest_gpt.topk.oracle.rules import Claim

_HOST_CELLS, _DEVICE_CELLS = 1 << 17, 1 << 24


def hides(claim: Claim) -> bool:
    """Whether a masked score may count as kept though the mask does not show it. Among scores it cannot show."""
    return claim.allows_holes or claim.value_bits is not None


def wrong_rows(claim: Claim) -> Array:
    (rows, width), device = claim.bits.shape, arrays.device_of(claim.bits)
    if not rows or not width:
        return np.zeros(rows, bool)
    step = max(1, (_HOST_CELLS if device is None else _DEVICE_CELLS) // width)
    wrong = [_wrong_in(claim.part(slice(first, first + step))) for first in range(0, rows, step)]
    return arrays.to_host(arrays.library(claim.bits).concatenate(wrong))


def _wrong_in(claim: Claim) -> Array:
    rules, form, kept, xp = claim.rules, claim.form, claim.chosen, arrays.library(claim.bits)
    starts, ends, counts = arrays.to_device(
        np.stack([claim.starts, claim.ends, claim.counts]), arrays.device_of(claim.bits)
    )
    columns = arrays.arange(claim.bits.shape[1], claim.bits)
    inside = (columns >= starts[:, None]) & (columns < ends[:, None])
    keys = rules.keys(claim.bits, form)
    left_out, count = inside & ~kept, kept.sum(1)
    worst = xp.amin(xp.where(kept, keys, form.top), 1)
    better = (kept & (keys > worst[:, None])).sum(1)
    if hides(claim):  # Masked scores make up the count, and all are kept if a NaN below them is.
        masked = rules.masked_key(form)
        hidden = left_out & (keys == masked)
        left_out &= ~hidden
        spare = hidden.sum(1)
        taken = xp.where(worst < masked, spare, xp.minimum(spare, (counts - count).clip(0)))
        count, better = count + taken, better + taken * (worst < masked)
        worst = xp.where((taken > 0) & (worst > masked), masked, worst)

    worst = worst[:, None]
    wrong = (left_out & (keys > worst)).any(1)
    wrong |= (count < counts) | ((count > counts) & (better >= counts)) if rules.ties == "keep_all" else count != counts
    if rules.ties in ("lowest", "highest"):
        tied, places = keys == worst, columns if rules.ties == "lowest" else len(columns) - 1 - columns
        last = xp.amax(xp.where(tied & kept, places, -1), 1)
        wrong |= (tied & left_out & (places < last[:, None])).any(1)
    if claim.value_bits is not None:
        wrong |= (kept & (claim.value_bits != claim.bits)).any(1)
    if claim.forbids_nan or claim.excuses_nan:
        has_nan = (inside & (keys == form.top)).any(1)
        wrong = wrong | has_nan if claim.forbids_nan else wrong & ~has_nan
    return wrong | (kept & ~inside).any(1)
