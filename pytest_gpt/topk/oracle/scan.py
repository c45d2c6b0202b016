"""Which rows are wrong, in one pass over the scores and a block of rows at a time. For NumPy and any PyTorch device.

An answer of distinct columns is right if the window holds no more scores above its worst than it does itself. Under a
tie policy, the ties on the favoured side of its outermost tie, the edge, count as above.
"""

from __future__ import annotations

import numpy as np

from pytest_gpt.topk.oracle import arrays
from pytest_gpt.topk.oracle.arrays import Array
from pytest_gpt.topk.oracle.rules import Claim, Rules

_HOST_CELLS, _DEVICE_CELLS = 1 << 22, 1 << 24
_HOST_SLOTS = 1 << 14
_SPAN = 1 << 18
_WIDE = 2048


def wrong_rows(claim: Claim) -> Array:
    (rows, width), k = claim.bits.shape, claim.chosen.shape[1]
    device = arrays.device_of(claim.bits)
    if not rows or not width:
        return (arrays.to_host(claim.chosen) != -1).any(1)
    if device is None:
        step = max(1, min(rows, _HOST_CELLS // width, _HOST_SLOTS // max(k, 1)))
        step = step if width >= _WIDE else max(1, min(step, _SPAN // width))
        owners = np.empty(step * (width + 1), np.int32)
    else:
        step = max(1, min(rows, _DEVICE_CELLS // max(width, k)))
        owners = claim.bits.new_empty(step * (width + 1), dtype=arrays.library(claim.bits).int32)
    limits = arrays.to_device(np.stack([claim.starts, claim.ends, claim.counts])[..., None], device)
    blocks = (slice(first, first + step) for first in range(0, rows, step))
    wrong = [_wrong_in(claim, block, limits[:, block], owners) for block in blocks]
    return arrays.to_host(arrays.library(claim.bits).concatenate(wrong))


def _wrong_in(claim: Claim, block: slice, limits: Array, owners: Array) -> Array:
    rules, form, bits, (starts, ends, counts) = claim.rules, claim.form, claim.bits[block], limits
    xp, (rows, width), k = arrays.library(bits), bits.shape, claim.chosen.shape[1]

    def reaching(key: int) -> Array:
        """Only for the keys of NaN and of a masked score, since no score has the key below theirs."""
        return _count(claim, bits, starts, ends, arrays.cast(xp.full_like(starts, key - 1), form.storage), None)

    if not k:
        return (reaching(form.top) > 0) & claim.forbids_nan

    given = arrays.cast(claim.chosen[block], "int64")
    columns = given + starts if rules.relative else given
    slots, row = arrays.arange(k, bits), arrays.arange(rows, bits)[:, None]
    live = slots < counts
    used = live & (columns >= starts) & (columns < ends)
    unsafe = (~used & (given != -1 if claim.allows_holes else live | (given != -1))).any(1)

    # Every slot signs its column, and one whose mark was overwritten shares it. No cell is read unwritten.
    cells = xp.where(used, columns, width) + row * (width + 1)
    marks = arrays.cast(slots, "int32")
    owners[cells] = marks
    unsafe |= ((owners[cells] != marks) & used).any(1)

    chosen = _gather(bits, row, columns * used)
    keys = rules.keys(chosen, form)
    worst = xp.amin(xp.where(used, keys, form.top), 1)[:, None]
    if rules.ties == "any":
        edge, expected = None, ((keys > worst) & used).sum(1)
    else:
        tied, expected = (keys == worst) & used, used.sum(1)
        if rules.ties == "lowest":
            edge = xp.amax(xp.where(tied, columns + 1, starts), 1)[:, None]
        else:
            edge = xp.amin(xp.where(tied, columns, ends), 1)[:, None]
    if claim.allows_holes:  # A row with a hole has its cutoff at the masked score, and no rule for those ties.
        masked, holes = rules.masked_key(form), (live & ~used).sum(1)
        keys = xp.where(used, keys, masked)
        worst = xp.where(holes[:, None] > 0, masked, worst)
        expected = xp.where(holes > 0, (keys > masked).sum(1), expected)
        if edge is not None:
            edge = xp.where(holes[:, None] > 0, starts if rules.ties == "lowest" else ends, edge)
    wrong = _count(claim, bits, starts, ends, worst, edge) != expected

    if claim.allows_holes and not rules.nan_wins:  # A hole cannot stand for a NaN.
        wrong |= reaching(masked) < holes + (used & (keys >= masked)).sum(1)
    if claim.value_bits is not None:
        wrong |= ((claim.value_bits[block] != chosen) & used).any(1)
    if rules.sorted:
        wrong |= misplaced(claim, keys, columns, used).any(1)
    if claim.forbids_nan:
        wrong |= ((keys == form.top) & used).any(1)
        if not claim.counts[block].all():
            wrong |= reaching(form.top) > 0
    if claim.excuses_nan:
        wrong &= reaching(form.top) == 0
    return unsafe | wrong


def misplaced(claim: Claim, keys: Array, columns: Array, used: Array) -> Array:
    """For each slot but the last, whether the next one should have come before it."""
    wrong = keys[..., 1:] > keys[..., :-1]
    if claim.rules.sorted == "stable":
        falls = columns[..., 1:] < columns[..., :-1]
        tied = (keys[..., 1:] == keys[..., :-1]) & used[..., :-1]
        wrong |= tied & (~falls if claim.rules.ties == "highest" else falls)
    return wrong & used[..., 1:]


def _gather(bits: Array, row: Array, columns: Array) -> Array:
    if isinstance(bits, np.ndarray) and bits.flags.c_contiguous:
        return bits.take(columns + row * bits.shape[1])
    return bits[row, columns]


def _count(claim: Claim, bits: Array, starts: Array, ends: Array, worst: Array, edge: Array | None) -> Array:
    """For each row, the scores in its window that rank above `worst`."""
    lowest, width = claim.rules.ties == "lowest", bits.shape[1]
    if isinstance(bits, np.ndarray) and width >= _WIDE:
        return _count_by_row(claim, bits, starts, ends, worst, edge)
    total = 0
    for first in range(0, width, _DEVICE_CELLS):
        keys = claim.rules.keys(bits[:, first : first + _DEVICE_CELLS], claim.form)
        columns = arrays.arange(keys.shape[1], bits) + first
        above = keys > worst
        if edge is not None:
            above |= (keys == worst) & (columns < edge if lowest else columns >= edge)
        if claim.windowed:
            above &= (columns >= starts) & (columns < ends)
        total += above.sum(1)
    return total


def _count_by_row(claim: Claim, bits: Array, starts: Array, ends: Array, worst: Array, edge: Array | None) -> Array:
    """The same for wide rows on the host, where one native comparison with a scalar is the fastest."""
    form, rules = claim.form, claim.rules
    scores, sizes = arrays.view(bits, form.name), abs(worst) - ((worst < 0) & (rules.zeros == "signed"))
    # It is not exact near zero, where a library may have turned subnormals off.
    native = (sizes >= 1 << form.mantissa) & (sizes <= form.inf) & (form.mantissa >= 23)
    cutoffs = arrays.view(np.where((worst > 0) == rules.largest, sizes, sizes | ~form.top), form.name)[:, 0]
    limits = np.concatenate([starts, ends if edge is None else edge, ends, worst, native], axis=1).tolist()
    counts = []
    for row, (start, middle, end, key, is_native) in enumerate(limits):
        count = 0
        for first, last, or_tied in ((start, middle, rules.ties == "lowest"), (middle, end, rules.ties == "highest")):
            for at in range(first, last, _SPAN):
                span = row, slice(at, min(at + _SPAN, last))
                if is_native:
                    count += _count_floats(scores[span], cutoffs[row], or_tied, rules)
                else:
                    keys = rules.keys(bits[span], form)
                    count += int(np.count_nonzero(keys >= key if or_tied else keys > key))
        counts.append(count)
    return np.array(counts)


def _count_floats(scores: Array, cutoff: Array, or_tied: bool, rules: Rules) -> int:
    greater, lesser = (scores, cutoff) if rules.largest else (cutoff, scores)
    if rules.nan_wins:  # A NaN compares false, so count the losers.
        return len(scores) - int(np.count_nonzero(greater < lesser if or_tied else greater <= lesser))
    return int(np.count_nonzero(greater >= lesser if or_tied else greater > lesser))
