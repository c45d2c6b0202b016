"""`assert_topk`: its arguments checked, every row scanned, and the first wrong one explained."""

from __future__ import annotations

import importlib.util
import warnings
from typing import Any, Literal

import numpy as np

from pytest_gpt.core.problem import reason
from pytest_gpt.store.arrays import dtype_named
from pytest_gpt.topk.oracle import arrays, scan
from pytest_gpt.topk.oracle.arrays import Array, Format
from pytest_gpt.topk.oracle.explain import explain
from pytest_gpt.topk.oracle.rules import Claim, Rules, WrongAnswer, whole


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
    ties: Literal["any", "lowest", "highest"] = "any",
    sorted: bool | Literal["stable"] = False,
    nan: Literal["largest", "smallest", "forbid"] = "largest",
) -> None:
    """Assert that `indices` is an exact top-k of each row of `scores`, whichever tied scores it chose.

    A row's candidates are the columns `[start, start + length)`; slots past the length hold -1. A wrong answer is an
    AssertionError that names the row, the rule and the values. A bad argument is a ValueError.
    """
    __tracebackhide__ = True
    judge(scores, indices, k, values, lengths, starts, Rules(relative, largest, ties, sorted, nan))


def judge(scores: Any, indices: Any, k: int | None, values: Any, lengths: Any, starts: Any, rules: Rules) -> None:
    __tracebackhide__ = True
    claim = _claim(scores, indices, k, values, lengths, starts, rules)
    wrong = np.flatnonzero(_wrong_rows(claim))
    if len(wrong):
        row = int(wrong[0])
        rule, text = explain(claim, row)
        others = f" ({len(wrong):,} of {len(claim.bits):,} rows are wrong)" if len(wrong) > 1 else ""
        raise WrongAnswer(f"row {row}: {rule}: {text}{others}", rule, row)


def _wrong_rows(claim: Claim) -> Array:
    on_cuda = getattr(claim.bits, "is_cuda", False)
    if on_cuda and claim.bits.numel() and claim.indices.numel() and importlib.util.find_spec("triton"):
        try:
            from pytest_gpt.topk.oracle import fused

            return fused.wrong_rows(claim)
        except Exception as error:  # Triton needs a C compiler and a GPU that it knows.
            warnings.warn(f"assert_topk takes a slower path, as Triton failed: {reason(error, 300)}", stacklevel=4)
    return scan.wrong_rows(claim)


def _claim(scores: Any, indices: Any, k: int | None, values: Any, lengths: Any, starts: Any, rules: Rules) -> Claim:
    __tracebackhide__ = True
    if isinstance(scores, np.ma.MaskedArray):
        raise ValueError("scores is a masked array. Fill it, or give the rows' windows as lengths= and starts=.")
    scores = arrays.as_array(scores)
    if scores.ndim not in (1, 2):
        raise ValueError(f"scores has shape {tuple(scores.shape)}. Give one row, or reshape it to (rows, width).")
    form = arrays.format_of(scores.dtype, "scores")
    k = None if k is None else whole("k", k, 0)
    bits = arrays.view(scores if scores.ndim == 2 else scores[None], form.storage)
    first, ends = windows(lengths, starts, *bits.shape)
    indices, values = _answer(indices, values, tuple(scores.shape[:-1]), k, form)

    def beside_scores(array: Array) -> Array:
        return arrays.to_device(array if scores.ndim == 2 else array[None], arrays.device_of(bits))

    value_bits = None if values is None else arrays.view(beside_scores(values), form.storage)
    windowed = lengths is not None or starts is not None
    return Claim(bits, form, beside_scores(indices), value_bits, first, ends, windowed, rules)


def windows(lengths: Any, starts: Any, rows: int, width: int) -> tuple[Array, Array]:
    """Each row's first column, and the one after its last."""
    first = np.zeros(rows, np.int64) if starts is None else _per_row("starts", starts, rows, width)
    ends = np.full(rows, width, np.int64) if lengths is None else first + _per_row("lengths", lengths, rows, width)
    if lengths is not None and (ends > width).any():
        row = int(np.argmax(ends > width))
        raise ValueError(f"row {row}: the window [{first[row]}, {ends[row]}) does not fit a row {width} wide.")
    return first, ends


def _per_row(name: str, given: Any, rows: int, width: int) -> Array:
    array = arrays.to_host(arrays.as_array(given))
    if not arrays.is_integer(array) or array.shape not in ((), (rows,)):
        raise ValueError(f"{name} is {array.dtype} of shape {array.shape}. Give one integer, or one a row ({rows}).")
    array = np.broadcast_to(array, (rows,))
    outside = (array < 0) | (array > width)
    if outside.any():
        row = int(np.argmax(outside))
        raise ValueError(f"row {row}: {name} holds {array[row]}, which does not fit a row {width} wide.")
    return array.astype(np.int64)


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
