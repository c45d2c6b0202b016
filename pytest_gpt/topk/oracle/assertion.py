"""`assert_topk`: its arguments checked, every row scanned, and the first wrong one explained."""

from __future__ import annotations

import importlib.util
import math
import warnings
from typing import Any, Literal

import numpy as np

from pytest_gpt.core.problem import reason
from pytest_gpt.store.arrays import dtype_named
from pytest_gpt.topk.oracle import arrays, masks, scan
from pytest_gpt.topk.oracle.arrays import Array, Format
from pytest_gpt.topk.oracle.explain import explain
from pytest_gpt.topk.oracle.pages import PageTable
from pytest_gpt.topk.oracle.rules import Claim, Rules, WrongAnswer, integer, whole


def assert_topk(
    scores: Any,
    indices: Any,
    *,
    k: int | None = None,
    values: Any = None,
    lengths: Any = None,
    starts: Any = None,
    relative: bool = False,
    largest: bool = True,
    ties: Literal["any", "lowest", "highest", "keep_all"] = "any",
    sorted: bool | Literal["stable"] = False,
    nan: Literal["largest", "smallest", "safe", "forbid"] = "largest",
    zeros: Literal["equal", "signed"] = "equal",
    masked: float | None = None,
    output: Literal["indices", "mask"] = "indices",
    min_length: int = 0,
    ks: Any = None,
    page_table: Any = None,
    page_size: int = 1,
) -> None:
    """Assert that `indices` is an exact top-k of each row of `scores`, whichever tied scores it chose.

    A row's candidates are the columns `[start, start + length)`; slots past the length hold -1. With `output="mask"`,
    `indices` is a boolean mask, or the scores with the losers at -inf. A wrong answer is an AssertionError that names
    the row, the rule and the values. A bad argument is a ValueError.
    """
    __tracebackhide__ = True
    rules = Rules(relative, largest, ties, sorted, nan, zeros, masked, output)
    min_length, page_size = integer("min_length", min_length), whole("page_size", page_size, 1)
    pages = None
    if page_table is not None:
        pages = PageTable(np.atleast_2d(arrays.to_host(arrays.as_array(page_table))), page_size)
    judge(scores, indices, k, values, lengths, starts, rules, ks=ks, pages=pages, min_length=min_length)


def judge(
    scores: Any,
    answer: Any,
    k: int | None,
    values: Any,
    lengths: Any,
    starts: Any,
    rules: Rules,
    *,
    ks: Any = None,
    pages: PageTable | None = None,
    min_length: int = 0,
    may_compile: bool = True,
) -> Array:
    """Raise WrongAnswer, or return what was chosen: the indices before any page table, or a boolean mask."""
    __tracebackhide__ = True
    scores = _scores(scores)
    form = arrays.format_of(scores.dtype, "scores")
    k = None if k is None else whole("k", k, 0)
    bits = arrays.view(scores if scores.ndim == 2 else scores[None], form.storage)
    first, ends = windows(lengths, starts, len(bits), bits.shape[1], min_length)
    wanted = None if ks is None else _per_row("ks", ks, len(bits), 0, math.inf, "a k is 0 or more")
    origins = first * rules.relative
    if pages:
        pages.check(first - origins, ends - origins)

    def beside_scores(array: Array) -> Array:
        return arrays.to_device(array if scores.ndim == 2 else array[None], arrays.device_of(bits))

    if rules.output == "mask":
        if (k is None and ks is None) or values is not None or pages:
            raise ValueError('output="mask" needs k= or ks=, and takes neither values= nor page_table=.')
        chosen, values = _mask(answer, tuple(scores.shape), form, rules)
    else:
        chosen, values = _answer(answer, values, tuple(scores.shape[:-1]), k, form)
        k = chosen.shape[-1]
        if wanted is not None and (wanted > k).any():
            raise ValueError(f"ks holds {wanted.max()}, and a row has {k} slots. No row's k may be greater.")
        if pages:
            undone = pages.undone(np.atleast_2d(arrays.to_host(chosen)), first - origins, ends - origins)
            chosen = undone.reshape(chosen.shape)
    value_bits = None if values is None else arrays.view(beside_scores(values), form.storage)
    counts = np.minimum(ends - first, (k or 0) if wanted is None else wanted)
    windowed = lengths is not None or starts is not None
    claim = Claim(bits, form, beside_scores(chosen), value_bits, first, ends, counts, windowed, rules)
    fusable = ks is None and rules.nan != "safe" and rules.zeros == "equal" and rules.masked is None
    _raise_for(claim, np.flatnonzero(_wrong_rows(claim, may_compile and fusable)))
    return claim.chosen


def _wrong_rows(claim: Claim, fuse: bool) -> Array:
    if claim.rules.output == "mask":
        return masks.wrong_rows(claim)
    on_cuda = fuse and getattr(claim.bits, "is_cuda", False)
    if on_cuda and claim.bits.numel() and claim.chosen.numel() and importlib.util.find_spec("triton"):
        try:
            from pytest_gpt.topk.oracle import fused

            return fused.wrong_rows(claim)
        except Exception as error:  # Triton needs a C compiler and a GPU that it knows.
            warnings.warn(f"assert_topk takes a slower path, as Triton failed: {reason(error, 300)}", stacklevel=4)
    return scan.wrong_rows(claim)


def _raise_for(claim: Claim, wrong_rows: Array) -> None:
    __tracebackhide__ = True
    if not len(wrong_rows):
        return
    row = int(wrong_rows[0])
    alone = claim.row_on_host(row)
    if not (broken := explain(alone)):
        raise RuntimeError(f"Row {row} was wrong and then right. Is something still writing to it? Synchronise first.")
    rule, text = broken
    others = f" ({len(wrong_rows):,} of {len(claim.bits):,} rows are wrong)" if len(wrong_rows) > 1 else ""
    wrong = WrongAnswer(f"row {row}: {rule}: {text}{others}", rule, row)
    wrong.claim = alone
    raise wrong


def _scores(given: Any) -> Array:
    if isinstance(given, np.ma.MaskedArray):
        raise ValueError("scores is a masked array. Fill it, or give the rows' windows as lengths= and starts=.")
    scores = arrays.as_array(given)
    if scores.ndim not in (1, 2):
        raise ValueError(f"scores has shape {tuple(scores.shape)}. Give one row, or reshape it to (rows, width).")
    return scores


def windows(lengths: Any, starts: Any, rows: int, width: int, min_length: int = 0) -> tuple[Array, Array]:
    """Each row's first column, and the one after its last. A negative length is an empty window."""
    fits = f"a row is {width} wide"
    first = np.zeros(rows, np.int64) if starts is None else _per_row("starts", starts, rows, 0, width, fits)
    if lengths is None:
        return first, np.full(rows, width, np.int64)
    ends = first + _per_row("lengths", lengths, rows, min_length, width, f"{fits}, and {min_length=}").clip(0)
    if (ends > width).any():
        row = int(np.argmax(ends > width))
        raise ValueError(f"row {row}: the window [{first[row]}, {ends[row]}) does not fit a row {width} wide.")
    return first, ends


def _per_row(name: str, given: Any, rows: int, least: int, most: float, why: str) -> Array:
    array = arrays.to_host(arrays.as_array(given))
    if not arrays.is_integer(array) or array.shape not in ((), (rows,)):
        raise ValueError(f"{name} is {array.dtype} of shape {array.shape}. Give one integer, or one a row ({rows}).")
    array = np.broadcast_to(array, (rows,))
    outside = (array < least) | (array > most)
    if outside.any():
        row = int(np.argmax(outside))
        raise ValueError(f"row {row}: {name} holds {array[row]}, which does not fit: {why}.")
    return array.astype(np.int64)


def _mask(given: Any, shape: tuple[int, ...], form: Format, rules: Rules) -> tuple[Array, Array | None]:
    """Which scores were kept; and the scores that came back, unless the mask is boolean."""
    __tracebackhide__ = True
    mask = _answer_array("the mask", given, "bool")
    if tuple(mask.shape) != shape:
        raise WrongAnswer(f"shape: the mask has shape {tuple(mask.shape)}, and the scores {shape}", "shape")
    name = arrays.dtype_name(mask.dtype)
    if name == "bool":
        return mask, None
    if name != form.name or not form.floating:
        allowed = f"bool or {form.name}" if form.floating else "bool"
        raise WrongAnswer(f"dtype: the mask has dtype {name}, not {allowed}", "dtype")
    return arrays.view(mask, form.storage) != form.inf | ~form.top * rules.largest, mask


def _answer(indices: Any, values: Any, batch: tuple[int, ...], k: int | None, form: Format) -> tuple[Array, Array]:
    __tracebackhide__ = True
    indices = _answer_array("indices", indices, "int64")
    shape = tuple(indices.shape)
    if len(shape) != len(batch) + 1 or shape[:-1] != batch or k not in (None, shape[-1]):
        wanted = str((*batch, "k" if k is None else k)).replace("'", "")
        raise WrongAnswer(f"shape: indices has shape {shape}, not {wanted}", "shape")
    if not arrays.is_integer(indices):
        raise WrongAnswer(f"dtype: indices has dtype {arrays.dtype_name(indices.dtype)}, not an integer one", "dtype")
    if arrays.dtype_name(indices.dtype) == "uint64":  # The largest would wrap to -1, and pass as padding.
        signed = arrays.view(indices, "int64")
        indices = arrays.library(signed).where(signed < 0, np.iinfo(np.int64).max, signed)
    if values is not None:
        values = _answer_array("values", values, form.name)
        if tuple(values.shape) != shape:
            raise WrongAnswer(f"shape: values has shape {tuple(values.shape)}, and indices {shape}", "shape")
        if (name := arrays.dtype_name(values.dtype)) != form.name:
            raise WrongAnswer(f"dtype: values has dtype {name}, and the scores {form.name}", "dtype")
    return indices, values


def _answer_array(name: str, given: Any, dtype_if_empty: str) -> Array:
    __tracebackhide__ = True
    try:
        array = arrays.as_array(given)
    except (TypeError, ValueError, RuntimeError):
        array = np.array(None)
    if isinstance(array, np.ndarray) and array.dtype.kind in "OSU":
        raise WrongAnswer(
            f"shape: {name} is {'None' if given is None else type(given).__name__}, not an array", "shape"
        )
    return array.astype(dtype_named(dtype_if_empty)) if isinstance(given, list) and not array.size else array
