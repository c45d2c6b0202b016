"""Contracts told from faults: by `infer_topk_options`, and in the message of a failing `check_topk`."""

import numpy as np
import pytest

from pytest_gpt import check_topk, infer_topk_options

SMALL = {"max_width": 96, "max_rows": 9, "save_to": False, "skip": "queued"}


def ordered(scores, signed=False):
    """Integers that rise with the scores. If signed, they are the bits in order, as a radix kernel has them."""
    bits = scores.view(np.int32).astype(np.int64)
    size = bits & 0x7FFFFFFF
    return np.where(bits < 0, ~size, size) if signed else np.where(size > 0x7F800000, 2**31, np.sign(bits) * size)


def lowest(scores, k):
    return np.argsort(-ordered(scores), axis=1, kind="stable")[:, :k]


def highest(scores, k):
    return np.argsort(scores, axis=1, kind="stable")[:, ::-1][:, :k]


def arrival(scores, k, rng=np.random.default_rng(0), signed=True):  # noqa: B008
    keys = ordered(scores, signed) * 1024 + rng.integers(1024, size=scores.shape)
    return rng.permuted(np.argsort(keys, axis=1)[:, -k:], axis=1)


def radix(scores, k, lengths, starts, out):
    """Like a server's: it reads aligned, contiguous rows, counts from the start, and fills ties as they arrive."""
    if scores.ctypes.data % 16 or scores.shape[1] % 4:
        raise RuntimeError("misaligned address")
    if not scores.flags.c_contiguous:
        raise ValueError("scores must be contiguous")
    out[:] = -1
    for row, (start, length) in enumerate(zip(starts, lengths, strict=True)):
        if length:
            out[row, : min(k, length)] = arrival(scores[row : row + 1, start : start + length], k)


def refusing(test):
    def kernel(scores, k):
        if test(scores):
            raise ValueError("not supported")
        return lowest(scores, k)

    return kernel


def with_holes(scores, k):
    answer = lowest(scores, k)
    return np.where(np.take_along_axis(scores, answer, 1) == -np.inf, -1, answer)


def sampler(scores, k):
    keys = ordered(scores)
    return np.where(keys >= np.sort(keys)[:, -k, None], scores, np.float32(-np.inf))


def unsafe_on_nan(scores, k):
    return np.where(np.isnan(scores).any(1, keepdims=True), 1 << 20, lowest(scores, k))


def loses_one_width(scores, k):
    return lowest(scores[:, :-1] if scores.shape[1] == 33 else scores, k)


STRICTEST = {"relative": False, "ties": "lowest", "sorted": "stable", "nan": "largest", "zeros": "equal"}
STRICTEST |= {"determinism": ["order", "batch"], "contiguous": False, "alignment": 1}
RADIX = {"relative": True, "ties": "any", "sorted": False, "nan": "safe", "zeros": "signed", "determinism": "values"}
RADIX |= {"contiguous": True, "alignment": 16}


@pytest.mark.parametrize(
    ("kernel", "differences"),
    [
        (lowest, {}),
        (highest, {"ties": "highest"}),
        (radix, RADIX),
        (lambda s, k: np.argsort(-s, axis=1, kind="stable")[:, :k], {"nan": "smallest"}),
        (lambda s, k: np.argsort(s, axis=1, kind="stable")[:, :k], {"largest": False}),
        (
            lambda s, k: (lowest if len(s) > 1 else highest)(s, k),
            {"ties": "any", "sorted": True, "determinism": "order"},
        ),
        (with_holes, {"masked": -np.inf}),
        (sampler, {"output": "mask", "ties": "keep_all", "sorted": False, "determinism": ["set", "batch"]}),
        (refusing(lambda s: s.strides[1] != 4), {"contiguous": "rows"}),
        (refusing(lambda s: s.shape[1] % 8), {"width_multiple": 8}),
        (refusing(lambda s: np.isnan(s).any()), {"nan": "forbid"}),
    ],
)
def test_the_strictest_options_are_found_and_the_printed_call_passes(kernel, differences):
    found = infer_topk_options(kernel, k=4, **SMALL)
    assert (found.options, found.faults) == (SMALL | STRICTEST | differences, [])
    call = str(found).splitlines()[0]
    assert eval(call, {"check_topk": check_topk, call.partition("(")[2].partition(",")[0]: kernel}).cases


def test_a_mask_with_a_finite_fill_is_known_for_a_mask_and_told_what_to_return():
    def finite(scores, k):
        masked = np.full_like(scores, -1e10)
        best = lowest(scores, k)
        np.put_along_axis(masked, best, np.take_along_axis(scores, best, 1), 1)
        return masked

    found = infer_topk_options(finite, k=4, only=["normal"], **SMALL)
    (fault,) = found.faults
    assert found.options["output"] == "mask"
    assert "a loser must be -inf; for another fill, return `answer != fill`" in fault


def test_a_refused_size_is_a_limit_and_a_given_option_stays():
    found = infer_topk_options(refusing(lambda s: len(s) > 4), k=4, max_width=96, ties="highest", only=["rows", "ulp"])
    assert (found.options["max_rows"], found.options["ties"]) == (4, "highest")
    assert any("ties:" in fault for fault in infer_topk_options(lowest, k=4, ties="highest", **SMALL).faults)


def test_a_fault_is_not_explained_away():
    found = infer_topk_options(loses_one_width, k=4, **SMALL)
    assert found.options == SMALL | STRICTEST
    assert found.faults[0].startswith("widths: widths-k4-float32-5x33: row 0: selection")
    found = infer_topk_options(unsafe_on_nan, k=4, **SMALL)
    assert (found.options["nan"], len(found.faults)) == ("forbid", 1)
    assert "only hides this fault" in str(found)


def causes(kernel, **options):
    with pytest.raises(AssertionError) as caught:
        check_topk(kernel, k=4, **SMALL | options)
    return set(str(caught.value).splitlines()[0].partition("in: ")[2].split(", ")), str(caught.value)


def test_a_failing_check_names_each_cause_once_and_its_advice_passes():
    names, text = causes(radix)
    assert names == {"relative", "alignment", "contiguous", "nan", "determinism"}
    advice = text.splitlines()[1].partition("pass ")[2].removesuffix(". That explains them all.")
    assert check_topk(radix, k=4, **SMALL, **eval(f"dict({advice})")).cases


def test_changing_ties_are_not_blamed_on_state_or_out_and_a_state_that_changes_them_is():
    def changing(scores, k, out):
        out[:] = arrival(scores, k, signed=False)

    names, text = causes(changing)
    assert names == {"determinism"}
    assert "such as repeat-" in text
    assert "state" not in text
    assert "dirty_out" not in text

    def by_what_out_held(scores, k, out):
        out[:] = (lowest if out.any() else highest)(scores, k)

    assert "with zeros in out" in causes(by_what_out_held)[1]


def test_a_probe_is_not_blamed_for_a_plain_fault():
    assert causes(lambda s, k: np.argsort(ordered(s) >> 1, axis=1)[:, -k:])[0].isdisjoint(
        {"state", "repeat", "other_k"}
    )


def test_a_refusal_is_no_wrong_answer_and_forbid_is_not_advised_for_unsafe_indices():
    names, text = causes(refusing(lambda s: s.shape[1] == 33))
    assert (names, "gave no wrong answer" in text) == ({"refused"}, True)
    names, text = causes(unsafe_on_nan)
    assert (names, "only hides this fault" in text, "fits it" in text) == ({"nan"}, True, False)
