"""A faulty kernel for each kind of fault, which `check_topk` must catch with its default arguments."""

import functools
import itertools
import re

import numpy as np
import pytest

from pytest_gpt import assert_topk, check_topk
from pytest_gpt.topk.harness import failures

K = 16
TOP = 2**31 - 1
FAULTS = []


def keys_of(scores):
    """Integers in the order of the scores, with every NaN on top and the zeros tied."""
    bits = scores.view(np.int32)
    sign, size = bits >> 31, bits & TOP
    keys = (size ^ sign) - sign
    keys[size > 0x7F800000] = TOP
    return keys


def best(keys, k):
    """Valid for any keys, and repeatable."""
    return np.argpartition(keys, -k, axis=-1)[..., -k:]


def right(scores, k):
    return best(keys_of(scores), k)


def windowed(scores, k, lengths, starts=None, fill=-1):
    starts = np.zeros_like(lengths) if starts is None else starts
    keys, answer = keys_of(scores), np.full((len(scores), k), fill)
    if (lengths == scores.shape[1]).all():
        return best(keys, k)
    for row, (start, length) in enumerate(zip(starts, lengths, strict=True)):
        window = keys[row, start : start + length]
        count = min(k, len(window))
        answer[row, :count] = best(window, count) + start if count else []
    return answer


def cutoffs(keys, k):
    return np.partition(keys, -k, axis=1)[:, -k, None]


def fault(family, rule, **options):
    """The family that is there to expose the fault, and the rule that it breaks. Options only describe the kernel."""

    def register(kernel):
        FAULTS.append(pytest.param(kernel, family, rule, options, id=kernel.__name__))
        return kernel

    return register


@fault("plateau", "selection")
def ties_chosen_over_better_scores(scores, k):
    keys = keys_of(scores)
    return best(np.minimum(keys, cutoffs(keys, k)), k)


@fault("constant", "duplicate")
def ties_doubled_in_a_flat_row(scores, k):
    answer = right(scores, k)
    answer[(scores == scores[:, :1]).all(1) & (scores.shape[1] > 8192)] = 0
    return answer


@fault("few_values", "padding")
def ties_lost(scores, k):
    keys = keys_of(scores)
    answer, cutoff = best(keys, k), cutoffs(keys, k)
    crowded = (keys == cutoff).sum(1, keepdims=True) > 2 * k
    return np.where(crowded & (np.take_along_axis(keys, answer, 1) == cutoff), -1, answer)


@fault("overflow", "selection")
def buffer_one_slot_short(scores, k):
    """It should switch to a slow path past 8,192 candidates, and does so one too late."""
    keys = keys_of(scores)
    candidates = keys >= cutoffs(keys, k)
    for row in np.flatnonzero(candidates.sum(1) == 8193):
        keys[row, np.flatnonzero(candidates[row])[-1]] = -TOP
    return best(keys, k)


@fault("overflow", "selection")
def full_buffer_drops_scores(scores, k):
    keys = keys_of(scores)
    candidates = keys >= cutoffs(keys, k)
    for row in np.flatnonzero(candidates.sum(1) > 16_384):
        keys[row, np.flatnonzero(candidates[row])[16_384:]] = -TOP
    return best(keys, k)


@fault("coarse", "selection")
def coarse_key_when_a_bin_is_crowded(scores, k):
    keys = keys_of(scores)
    crowded = (keys >> 13 == cutoffs(keys, k) >> 13).sum(1) > 3000
    keys[crowded] >>= 13
    return best(keys, k)


@fault("ulp", "selection")
def last_bit_of_negatives_ignored(scores, k):
    keys = keys_of(scores)
    return best(np.where(keys < 0, keys & ~1, keys), k)


@fault("tails", "selection")
def cutoff_search_gives_up(scores, k):
    """Forty halvings of the range of values cannot part scores that lie closer than that."""
    keys = keys_of(scores)
    with np.errstate(all="ignore"):
        step = (scores.max(1).astype(float) - scores.min(1)) / 2**40
        for row in np.flatnonzero(np.isfinite(step) & (step > 1)):
            keys[row] = np.clip(np.floor(scores[row] / step[row]), -TOP, TOP)
    return best(keys, k)


@fault("scales", "selection")
def sentinel_is_not_the_least_score(scores, k):
    return right(np.maximum(scores, np.float32(-1e30)), k)


@fault("uniform", "selection")
def negatives_ranked_by_their_bits(scores, k):
    return best(np.where(np.isnan(scores), TOP, scores.view(np.int32)), k)


@fault("nans", "selection")
def negative_nan_ranked_last(scores, k):
    return best(np.where(np.isnan(scores) & np.signbit(scores), -TOP, keys_of(scores)), k)


@fault("infinities", "padding")
def minus_infinity_taken_for_padding(scores, k):
    answer = right(scores, k)
    return np.where(np.take_along_axis(scores, answer, 1) == -np.inf, -1, answer)


@fault("zeros", "ties", ties="lowest", max_width=4096)
def zeros_do_not_tie(scores, k):
    keys = keys_of(scores).astype(np.int64) * 2 - (scores.view(np.int32) == -(2**31))
    return best((keys << 20) - np.arange(scores.shape[1]), k)


@fault("subnormals", "selection")
def subnormals_flushed(scores, k):
    keys = keys_of(scores)
    return best(np.where(abs(keys) < 1 << 23, 0, keys), k)


@fault("limits", "selection", dtypes="int64")
def integers_rounded_to_float(scores, k):
    return best(scores.astype(np.float64), k)


@fault("limits", "selection", dtypes="int32")
def least_integer_negated(scores, k):
    return np.argpartition(-scores, k - 1, axis=1)[:, :k]


@fault("normal", "selection", dtypes="uint8")
def unsigned_read_as_signed(scores, k):
    return best(scores.view(np.int8).astype(np.int32), k)


@fault("placement", "selection")
def quota_for_each_block(scores, k):
    keys = keys_of(scores)
    if scores.shape[1] > 32_768:
        block = keys[:, -1024:]
        block[block < cutoffs(block, k - 2)] = -TOP
    return best(keys, k)


@fault("placement", "selection")
def sample_trusted(scores, k):
    """It takes the k-th best of every 32nd score, and keeps only what is better."""
    keys = keys_of(scores)
    if scores.shape[1] > 64 * k:
        keys[keys <= cutoffs(keys[:, ::32], k)] = -TOP
    return best(keys, k)


@fault("poison", "window")
def reads_to_a_multiple_of_four(scores, k, lengths):
    return windowed(scores, k, np.where(lengths > k, np.minimum(lengths + 3 & ~3, scores.shape[1]), lengths))


@fault("poison", "window")
def reads_before_the_start(scores, k, lengths, starts):
    return windowed(scores, k, lengths + starts % 4, starts & ~3)


@fault("origin", "window")
def indices_count_from_the_start(scores, k, starts):
    answer = windowed(scores, k, scores.shape[1] - starts, starts)
    return np.where(answer < 0, -1, answer - starts[:, None])


@fault("padding", "padding")
def pads_with_zero(scores, k, lengths):
    return windowed(scores, k, lengths, fill=0)


@fault("ragged", "window")
def one_length_for_a_large_batch(scores, k, lengths):
    return windowed(scores, k, np.full_like(lengths, lengths.max()) if len(scores) > 256 else lengths)


@fault("hints", "selection")
def duplicate_hints_trusted(scores, k, hint):
    """The least hinted score is a safe cutoff only if the hints are distinct."""
    keys = keys_of(scores)
    if ((hint >= 0) & (hint < scores.shape[1])).all():
        keys[keys < np.take_along_axis(keys, hint, 1).min(1, keepdims=True)] = -TOP
    return best(keys, k)


@fault("hints", "selection")
def hint_verified_one_short(scores, k, hint):
    """The count of scores that reach the least hinted one is checked, but against k - 1."""
    keys = keys_of(scores)
    if ((hint >= 0) & (hint < scores.shape[1])).all():
        reached = keys >= np.take_along_axis(keys, hint, 1).min(1, keepdims=True)
        keys[~reached & (reached.sum(1, keepdims=True) >= k - 1)] = -TOP
    return best(keys, k)


@fault("hints", "raised IndexError")
def hint_read_unchecked(scores, k, hint):
    np.take_along_axis(scores, hint, 1)
    return right(scores, k)


@fault("padding", "unwritten")
def padding_left_unwritten(scores, k, lengths, out):
    answer = windowed(scores, k, lengths)
    np.copyto(out, answer, where=answer >= 0)


@fault("overflow", "overrun")
def ties_written_past_the_end(scores, k, out):
    keys = keys_of(scores)
    out[:] = best(keys, k)
    if (keys[-1] >= cutoffs(keys[-1:], k)).sum() > k or (keys[0] == cutoffs(keys[:1], k)).sum() > 2048:
        np.lib.stride_tricks.as_strided(out[-1], (k + 1,))[k] = 7


@fault("dirty_out", "duplicate")
def out_trusted_when_it_looks_filled(scores, k, out):
    if out.any():
        out[:] = right(scores, k)


@fault("widths", "selection")
def gap_between_tiers(scores, k):
    return right(scores[:, :-1] if scores.shape[1] == 12_289 else scores, k)


@fault("widths", "selection")
def odd_tail_lost(scores, k):
    return right(scores[:, :-1] if scores.shape[1] % 128 == 1 and scores.shape[1] > k else scores, k)


@fault("rows", "selection")
def large_and_wide_batches_use_a_coarse_key(scores, k):
    return best(keys_of(scores) >> (len(scores) >= 256 and scores.shape[1] > 16_384), k)


@fault("ulp", "selection")
def a_single_wide_row_uses_a_coarse_key(scores, k):
    return best(keys_of(scores) >> (len(scores) == 1 and scores.shape[1] > 32_768), k)


@fault("placement", "window")
def indices_in_sixteen_bits(scores, k):
    return right(scores, k).astype(np.int16)


@fault("layout", "selection")
def row_stride_ignored(scores, k):
    if scores.strides[1] == 4:
        scores = np.lib.stride_tricks.as_strided(scores, strides=(4 * scores.shape[1], 4))
    return right(scores, k)


@fault("layout", "selection")
def misaligned_head_skipped(scores, k):
    head = -scores.ctypes.data % 16 // 4
    return right(scores[:, head:], k) + head


@fault("nans", "mutation")
def input_mutated(scores, k):
    answer = right(scores, k)
    scores[np.isnan(scores)] = np.nan
    return answer


@fault("padding", "mutation")
def lengths_mutated(scores, k, lengths):
    answer = windowed(scores, k, lengths)
    np.maximum(lengths, 1, out=lengths)
    return answer


@fault("state", "selection")
def answer_cached_by_buffer(scores, k, last=[None, None]):  # noqa: B006
    if last[0] is not scores:
        last[:] = scores, right(scores, k)
    return last[1]


@fault("state", "window")
def scratch_of_a_wider_call_kept(scores, k, last=[]):  # noqa: B006
    keys = keys_of(scores)
    before = last.pop() if last else keys
    last.append(keys)
    if before.shape[1] > 2 * keys.shape[1] and len(before) > len(keys):
        keys = np.concatenate([keys, before[: len(keys), keys.shape[1] :]], axis=1)
    return best(keys, k)


@fault("repeat", 'determinism "set"')
def arrival_order_breaks_ties(scores, k, calls=itertools.count()):  # noqa: B008
    if next(calls) % 3 == 0 and scores.shape[1] > 8192:
        return scores.shape[1] - 1 - right(scores[:, ::-1], k)
    return right(scores, k)


@fault("zeros", "values")
def values_lose_the_sign_of_zero(scores, k):
    answer = right(scores, k)
    values = np.take_along_axis(scores, answer, 1)
    return np.where(values == 0, np.float32(0), values), answer


@fault("ulp", "order", sorted=True)
def sorted_on_a_coarse_key(scores, k):
    keys = keys_of(scores)
    answer = best(keys, k)
    return np.take_along_axis(answer, np.argsort(~np.take_along_axis(keys, answer, 1) >> 16, axis=1), 1)


@pytest.fixture(scope="module")
def cached_build():
    """The tests share their inputs, which no kernel is ever handed."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(failures, "build", functools.lru_cache(maxsize=400)(failures.build))
        yield


@pytest.mark.usefixtures("cached_build")
@pytest.mark.parametrize(("kernel", "family", "rule", "options"), FAULTS)
def test_the_default_suite_catches(kernel, family, rule, options, monkeypatch):
    found = []
    monkeypatch.setattr("pytest_gpt.topk.harness.check._report", lambda failed, *_: found.extend(failed) or [])
    with pytest.raises(AssertionError):
        check_topk(kernel, k=K, **options)
    assert any(re.search(rf"\b{rule}:", str(f.wrong)) for f in found if f.case.family == family), found[:3]


def test_the_kernels_are_right_without_their_faults():
    assert {"padding", "origin", "poison"} < set(check_topk(windowed, k=K).families)


@pytest.mark.parametrize("kernel", [buffer_one_slot_short, gap_between_tiers, last_bit_of_negatives_ignored])
def test_random_scores_would_not_have_shown_it(kernel):
    scores = np.random.default_rng(0).standard_normal((32, 16_384), np.float32)
    assert_topk(scores, kernel(scores, K))
