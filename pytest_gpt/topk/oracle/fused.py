# mypy: disable-error-code="import-not-found, import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""The scan of `scan.py` as two Triton kernels: one reads the answer, and the other reads the scores once."""

import math

import numpy as np
import torch
import triton
import triton.language as tl

from pytest_gpt.topk.oracle.arrays import Array
from pytest_gpt.topk.oracle.rules import Claim

_BITMAP_WORDS = 1 << 24
_SLOTS, _COLUMNS = 512, 4096


@triton.jit
def _keys(bits, FORM: tl.constexpr):
    """As `Rules.keys`, widened to 32 bits at least."""
    TOP: tl.constexpr = FORM[0]
    INF: tl.constexpr = FORM[1]
    UNSIGNED: tl.constexpr = FORM[2]
    LARGEST: tl.constexpr = FORM[3]
    NAN_KEY: tl.constexpr = FORM[4]
    if TOP < 1 << 31:
        bits = bits.to(tl.int32)
    if INF < TOP:
        size = bits & TOP
        keys = tl.where(bits < 0, -size, size) if LARGEST else tl.where(bits < 0, size, -size)
        keys = tl.where(size > INF, NAN_KEY, keys)
    else:
        keys = bits ^ (-TOP - 1) if UNSIGNED else bits
        if not LARGEST:
            keys = keys ^ -1
    return keys


@triton.jit
def _window(windows, row, width, WINDOWED: tl.constexpr):
    if WINDOWED:
        start, end = tl.load(windows + 2 * row), tl.load(windows + 2 * row + 1)
    else:
        start, end = row * 0, row * 0 + width
    return start, end


@triton.jit(do_not_specialize=["row_stride", "width", "rows", "words"])
def _read_answer(
    scores,
    row_stride,
    column_stride,
    width,
    windows,
    state,
    rows,
    indices,
    values,
    k,
    bitmap,
    words,
    FORM: tl.constexpr,
    WINDOWED: tl.constexpr,
    TIES: tl.constexpr,
    RELATIVE: tl.constexpr,
    SORTED: tl.constexpr,
    VALUES: tl.constexpr,
    FORBID: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Write a row's balance (minus the count that it should have, or 1 if it is wrong already), worst key and edge."""
    TOP: tl.constexpr = FORM[0]
    row = tl.program_id(0).to(tl.int64)
    start, end = _window(windows, row, width, WINDOWED)
    origin = start if RELATIVE else row * 0
    live_count = tl.minimum(end - start, k)
    scores += row * row_stride
    bitmap += row * words
    for first in range(0, words, BLOCK):  # Here, since one more launch costs more than the clearing does.
        cleared = first + tl.arange(0, BLOCK)
        tl.store(bitmap + cleared, 0, cleared < words)
    tl.debug_barrier()
    faults, tied_count, edge, worst = row * 0, row * 0, start, row * 0 + TOP
    if TIES == "highest":
        edge = end
    for first in range(0, k, BLOCK):
        slots = first + tl.arange(0, BLOCK)
        given = tl.load(indices + row * k + slots, slots < k, other=-1).to(tl.int64)
        columns = given + origin
        live = slots < live_count
        used = live & (columns >= start) & (columns < end)
        wrong = tl.where(live, used == 0, (given != -1) & (slots < k))
        mark = (1 << (columns & 31)).to(tl.int32)
        marked = tl.atomic_or(bitmap + (columns >> 5), mark, mask=used, sem="relaxed")
        wrong |= used & ((marked & mark) != 0)
        bits = tl.load(scores + columns * column_stride, used, other=0)
        keys = tl.where(used, _keys(bits, FORM).to(tl.int64), TOP)
        if VALUES:
            wrong |= used & (tl.load(values + row * k + slots, used, other=0) != bits)
        if FORBID:
            wrong |= used & (keys == TOP)
        if SORTED != "False":
            paired = slots + 1 < live_count
            after = tl.load(indices + row * k + slots + 1, paired, other=0).to(tl.int64) + origin
            paired &= (after >= start) & (after < end)
            next_keys = _keys(tl.load(scores + after * column_stride, paired, other=0), FORM).to(tl.int64)
            wrong |= paired & (next_keys > keys)
            if SORTED == "stable":
                wrong |= paired & (next_keys == keys) & (after > columns if TIES == "highest" else after < columns)
        faults += tl.sum(wrong.to(tl.int64))

        least = tl.minimum(worst, tl.min(keys))
        tied = used & (keys == least)
        tied_count = tl.where(least == worst, tied_count, 0) + tl.sum(tied.to(tl.int64))
        if TIES == "lowest":
            edge = tl.maximum(tl.where(least == worst, edge, start), tl.max(tl.where(tied, columns + 1, start)))
        if TIES == "highest":
            edge = tl.minimum(tl.where(least == worst, edge, end), tl.min(tl.where(tied, columns, end)))
        worst = least
    expected = live_count - tied_count if TIES == "any" else live_count
    tl.store(state + row, tl.where(faults > 0, 1, -expected))
    tl.store(state + rows + row, worst)
    tl.store(state + 2 * rows + row, edge)


@triton.jit(do_not_specialize=["rows", "blocks"])
def _count_scores(
    scores,
    row_stride,
    column_stride,
    width,
    windows,
    state,
    rows,
    blocks,
    FORM: tl.constexpr,
    WINDOWED: tl.constexpr,
    TIES: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Add to a row's balance the scores of one block that rank above its worst key."""
    row = (tl.program_id(0) // blocks).to(tl.int64)
    first = (tl.program_id(0) % blocks).to(tl.int64) * BLOCK
    start, end = _window(windows, row, width, WINDOWED)
    if (first < end) & (first + BLOCK > start):
        lanes = tl.arange(0, BLOCK)
        # The load is masked by the width and not by the window, so that it can be vectorised.
        bits = tl.load(scores + row * row_stride + (first + lanes) * column_stride, first + lanes < width, other=0)
        keys = _keys(bits, FORM)
        worst = tl.load(state + rows + row).to(keys.dtype)
        above = keys > worst
        if TIES != "any":
            edge = _lane(tl.load(state + 2 * rows + row) - first, BLOCK)
            above |= (keys == worst) & (lanes < edge if TIES == "lowest" else lanes >= edge)
        above &= lanes < _lane(end - first, BLOCK)
        if WINDOWED:
            above &= lanes >= _lane(start - first, BLOCK)
        tl.atomic_add(state + row, tl.sum(above.to(tl.int32)).to(tl.int64), sem="relaxed")


@triton.jit
def _lane(offset, BLOCK: tl.constexpr):
    return tl.minimum(tl.maximum(offset, 0), BLOCK).to(tl.int32)


def wrong_rows(claim: Claim) -> Array:
    rows, width = claim.bits.shape
    step = max(1, _BITMAP_WORDS // math.ceil(width / 32))
    parts = [claim] if rows <= step else [claim.part(slice(first, first + step)) for first in range(0, rows, step)]
    with torch.cuda.device_of(claim.bits):
        return np.concatenate([_balances(part) for part in parts]) != 0


def _balances(claim: Claim) -> Array:
    form, rules, bits = claim.form, claim.rules, claim.bits
    rows, width = bits.shape
    words, blocks = math.ceil(width / 32), math.ceil(width / _COLUMNS)
    bitmap = bits.new_empty(rows * words, dtype=torch.int32)
    windows = state = bits.new_empty(3 * rows, dtype=torch.int64)
    if claim.windowed:
        windows = torch.from_numpy(np.stack([claim.starts, claim.ends], 1)).to(bits.device)
    indices = claim.chosen.contiguous()
    values = bits if claim.value_bits is None else claim.value_bits.contiguous()
    shared = bits, *bits.stride(), width, windows, state, rows
    order = form.top, form.inf, form.unsigned, rules.largest, form.top if rules.nan_wins else -form.top
    fixed = {"FORM": order, "WINDOWED": claim.windowed, "TIES": rules.ties}
    _read_answer[(rows,)](
        *shared,
        indices,
        values,
        indices.shape[1],
        bitmap,
        words,
        **fixed,
        RELATIVE=rules.relative,
        SORTED=str(rules.sorted),
        VALUES=claim.value_bits is not None,
        FORBID=claim.forbids_nan,
        BLOCK=_SLOTS,
        num_warps=8,
    )
    _count_scores[(rows * blocks,)](*shared, blocks, **fixed, BLOCK=_COLUMNS, num_warps=8)
    return state.cpu().numpy()[:rows]
