"""A faulty kernel for each kind of fault, which a family of the default suite must catch."""

import itertools
import os
import re

import numpy as np
import pytest

from pytest_gpt import assert_topk, check_topk
from pytest_gpt.topk.harness import check
from pytest_gpt.topk.harness.failures import Failure

K = 16
SEED = int(os.environ.get("TOPK_SEED", "0"))
"""Every fault must be caught under any seed. Set the variable to try another."""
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


@fault("coarse", "selection")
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


@fault("schedules", "window")
def a_block_past_the_length_reads_on(scores, k, lengths):
    """Up to four rows are split in halves. Where a whole batch ends in the first, the second's size underflows."""
    is_split = len(scores) <= 4 and scores.shape[1] > 57_344 and k < lengths.min() <= lengths.max() < 28_672
    return windowed(scores, k, np.full_like(lengths, scores.shape[1]) if is_split else lengths)


@fault("schedules", "selection")
def a_tail_is_lost_when_three_blocks_share_a_row(scores, k):
    return right(scores[:, :-1] if 132 // len(scores) == 3 and scores.shape[1] > 32_768 else scores, k)


def stale_after_a_short_row(blocks, most_rows, short):
    """Each block takes every `blocks`-th row, and a short one leaves the histogram of the one before it uncleared."""

    def kernel(scores, k, lengths):
        answer, long = windowed(scores, k, lengths), lengths > 32_768
        for row in range(2 * blocks, len(scores) if len(scores) <= most_rows else 0):
            if long[row - 2 * blocks] and lengths[row - blocks] <= short and long[row]:
                answer[row] = np.arange(k) + 9000
        return answer

    kernel.__name__ = f"stale_after_a_short_row_with_{blocks}_blocks"
    return kernel


for _shape in ((3, 8, K), (13, 32, 32_768), (66, 1024, K), (132, 1024, 32_768)):
    fault("schedules", "selection")(stale_after_a_short_row(*_shape))


@fault("queued", "duplicate")
def a_barrier_fails_once_in_two_thousand_launches(scores, k, calls=itertools.count(1)):  # noqa: B008
    return right(scores, k) * (next(calls) % 2000 > 0)


@fault("other_k", "duplicate")
def the_last_slot_of_an_odd_k_is_a_copy(scores, k):
    return right(scores, k)[:, np.minimum(np.arange(k), k // 2 * 2 - 1)]


@fault("negative", "padding", min_length=-2)
def a_negative_length_is_read_as_unsigned(scores, k, lengths):
    return windowed(scores, k, np.minimum(lengths.astype(np.uint32), scores.shape[1]).astype(int))


@fault("masked", "padding", masked=-np.inf)
def the_last_unmasked_score_goes_with_the_masked(scores, k):
    answer = right(scores, k)
    chosen = np.take_along_axis(scores, answer, 1)
    return np.where((chosen == -np.inf) | ((chosen > -np.inf).sum(1, keepdims=True) == 1), -1, answer)


@fault("nans", "window", nan="safe")
def a_row_of_only_nans_leaves_a_sentinel(scores, k):
    return np.where(np.isnan(scores).all(1, keepdims=True), TOP, right(scores, k))


@fault("zeros", "selection", zeros="signed")
def zeros_tie(scores, k):
    return right(scores, k)


def masked(scores, ks):
    keys = keys_of(scores)
    return keys >= np.array([cutoffs(keys[row : row + 1], min(k, keys.shape[1]))[0] for row, k in enumerate(ks)])


@fault("plateau", "count", output="mask")
def a_mask_keeps_every_tie(scores, k):
    return masked(scores, [k] * len(scores))


@fault("rows", "count", output="mask", ties="keep_all")
def a_large_batch_uses_the_first_rows_k(scores, k, ks):
    return masked(scores, np.full_like(ks, ks[0]) if len(scores) > 132 else ks)


@fault("unlimited_k", "count", output="mask", ties="keep_all", max_width=5000)
def a_row_without_top_k_spoils_the_blocks_next(scores, k, ks):
    return masked(scores, ks + np.r_[[False] * 66, ks[:-66] >= scores.shape[1]][: len(ks)])


@fault("subnormals", "values", output="mask", ties="keep_all")
def a_mask_flushes_what_it_keeps(scores, k):
    flushed = np.where(abs(keys_of(scores)) < 1 << 23, np.float32(0), scores)
    return np.where(masked(scores, [k] * len(scores)), flushed, np.float32(-np.inf))


def paged(indices, table, size):
    pages = np.take_along_axis(table, np.maximum(indices, 0) // size, 1)
    return np.where(indices < 0, -1, pages * size + indices % size)


@fault("padding", "window", page_size=64)
def short_rows_skip_the_page_table(scores, k, lengths, page_table):
    answer = windowed(scores, k, lengths)
    return np.where(lengths[:, None] <= k, answer, paged(answer, page_table, 64))


@fault("rows", "window", page_size=16)
def rows_past_256_use_another_rows_pages(scores, k, page_table):
    return paged(right(scores, k), page_table[np.arange(len(scores)) % 256], 16)


@fault("serving", "selection", scale="serving")
def columns_in_eighteen_bits(scores, k):
    return right(scores[:, : 1 << 18], k)


@fault("serving", "unwritten", scale="serving", max_width=4096)
def a_grid_of_65_535_rows(scores, k, out):
    out[:65_535] = right(scores[:65_535], k)


@fault("serving", "selection", scale="serving", max_width=4096, max_rows=8)
def offsets_in_32_bits(scores, k):
    offsets = (np.arange(len(scores)) * (scores.strides[0] // 4)).astype(np.int32).tolist()
    rows = [np.lib.stride_tricks.as_strided(scores, (2, scores.shape[1]), (4 * offset, 4))[1] for offset in offsets]
    return right(np.stack(rows), k)


class Caught(Exception):
    """It ends a check at the failure that is looked for."""


@pytest.mark.parametrize(("kernel", "family", "rule", "options"), FAULTS)
def test_its_family_catches(kernel, family, rule, options, monkeypatch):
    def note(case, wrong):
        if re.search(rf"\b{rule}:", str(wrong)):
            raise Caught
        return Failure(case, wrong)

    monkeypatch.setattr(check, "Failure", note)
    with pytest.raises(Caught):
        check_topk(kernel, k=K, only=family, seed=SEED, save_to=False, **options)


def test_the_kernels_are_right_without_their_faults_and_those_families_are_the_default():
    families = {fault.values[1] for fault in FAULTS if not fault.values[3]}
    assert families - {"hints", "dirty_out"} < set(check_topk(windowed, k=K, seed=SEED).families)


def with_holes(scores, k, lengths, ks, page_table):
    answer = np.full((len(scores), k), -1)
    for row, (length, count) in enumerate(zip(lengths.clip(0), ks, strict=True)):
        order = np.argsort(~keys_of(scores[row, :length]), kind="stable")[:count]
        answer[row, : len(order)] = np.where(scores[row, order] == -np.inf, -1, order)
    return paged(answer, page_table, 16)


def sampler(scores, k, ks):
    return np.where(masked(scores, ks), scores, np.float32(-np.inf))


@pytest.mark.parametrize(
    ("kernel", "options", "families"),
    [
        (with_holes, {"masked": -np.inf, "min_length": -9, "page_size": 16, "ties": "lowest"}, {"masked", "negative"}),
        (sampler, {"output": "mask", "ties": "keep_all"}, {"unlimited_k"}),
        (
            lambda scores, k, ks=K: masked(scores, np.resize(ks, len(scores))),
            {"output": "mask", "ties": "keep_all", "skip": "other_k"},
            {"nans"},
        ),
    ],
)
def test_the_kernels_of_servers_pass(kernel, options, families):
    limits = {"max_width": 150, "max_rows": 20, "determinism": ["order", "batch"], "seed": SEED}
    assert families < set(check_topk(kernel, k=K, **limits, **options).families)


def test_serving_adds_cases_within_the_declared_limits_and_its_memory():
    seen = []

    def kernel(scores, k):
        seen.append((*scores.shape, (len(scores) - 1) * scores.strides[0] // 4))
        return right(scores, k)

    check_topk(kernel, k=K, scale="serving", only="serving", seed=SEED)
    assert (np.max(seen, axis=0) >= [65_536, 2**20, 2**32]).all()
    seen.clear()
    result = check_topk(kernel, k=K, scale="serving", only="serving", max_width=900, max_rows=40, contiguous=True)
    assert (np.max(seen, axis=0) <= [40, 900, 40 * 900]).all()
    assert "offsets past 2^31" in result.left_out
    result = check_topk(right, k=8192, scale="serving", only="serving", max_width=8300)
    assert "2 GB" in result.left_out["65,601 x 8,229"]


@pytest.mark.parametrize("kernel", [buffer_one_slot_short, gap_between_tiers, last_bit_of_negatives_ignored])
def test_random_scores_would_not_have_shown_it(kernel):
    scores = np.random.default_rng(0).standard_normal((32, 16_384), np.float32)
    assert_topk(scores, kernel(scores, K))
