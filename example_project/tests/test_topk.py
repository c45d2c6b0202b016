"""A top-k kernel for ragged batches, held to its promises: exact, ties to the lowest index, and faster than a sort."""

import numpy as np
import pytest

from pytest_gpt import check_topk, compare_kernels

PROMISES = {"ties": "lowest", "nan": "forbid"}


def by_cutoff(scores, k, lengths):
    """Find each row's k-th best score, take all that beat it, and fill up with its first ties."""
    indices = np.full((len(scores), k), -1)
    for row, length in enumerate(lengths):
        window, count = scores[row, :length], min(k, length)
        if count:
            cutoff = np.partition(window, -count)[-count]
            chosen = np.concatenate([np.flatnonzero(window > cutoff), np.flatnonzero(window == cutoff)])
            indices[row, :count] = chosen[:count]
    return indices


def by_sorting(scores, k):
    return np.argsort(-scores, axis=1, kind="stable")[:, :k]


def test_any_of_the_tied_scores_will_do(tie_aware_check):
    scores = np.array([[3, 1, 2, 2]], np.float32)
    tie_aware_check(scores, [[0, 2]])
    tie_aware_check(scores, [[3, 0]])


def test_the_whole_suite():
    print(check_topk(by_cutoff, k=64, determinism=["order", "batch"], **PROMISES))


@pytest.mark.trt_topk(k=64, only=["plateau", "ulp", "ragged"], **PROMISES)
def test_case_by_case(topk_case):
    topk_case.check(by_cutoff)


def test_half_precision_inside_is_caught():
    def rounded(scores, k, lengths):
        return by_cutoff(scores.clip(-6e4, 6e4).astype(np.float16), k, lengths)

    with pytest.raises(AssertionError, match="selection"):
        check_topk(rounded, k=64, only="ulp", save_to=False, **PROMISES)


def test_it_beats_a_sort():
    grid = {"widths": 32_768, "batches": 8, "families": "normal", "pairs": 4}
    print(compare_kernels(by_cutoff, by_sorting, k=64, min_floor=1.0, **grid, **PROMISES))
