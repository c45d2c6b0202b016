"""The oracle's rules for masks, masked scores, a k for each row and page tables, against every possible answer."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_gpt import assert_topk, check_topk
from pytest_gpt.topk.oracle import arrays, scan

INF = math.inf
SCORES = st.lists(st.sampled_from([-INF, -INF, -1.0, -0.0, 0.0, 2.0, INF, math.nan]), min_size=1, max_size=5)
RULES = st.fixed_dictionaries(
    {
        "largest": st.booleans(),
        "ties": st.sampled_from(["any", "lowest", "highest"]),
        "nan": st.sampled_from(["largest", "smallest", "safe"]),
        "zeros": st.sampled_from(["equal", "signed"]),
    }
)


def passes(*arguments, **options):
    try:
        assert_topk(*arguments, **options)
    except AssertionError:
        return False
    return True


def right_sets(row, window, k, largest, ties, nan, zeros):
    def rank(column):
        score = row[column]
        order = (
            (1 if nan == "largest" else -1, 0, 0)
            if math.isnan(score)
            else (0, score, math.copysign(zeros == "signed", score))
        )
        return order if largest else tuple(-part for part in order)

    count = min(k, len(window))
    if nan == "safe" and any(math.isnan(row[column]) for column in window):
        return [set(columns) for columns in itertools.combinations(window, count)]
    best = sorted(window[::-1] if ties == "highest" else window, key=rank, reverse=True)[:count]
    if ties in ("lowest", "highest") or not count:
        return [set(best)]
    better = {column for column in window if rank(column) > rank(best[-1])}
    tied = [column for column in window if rank(column) == rank(best[-1])]
    sizes = range(count - len(better), (len(tied) if ties == "keep_all" else count - len(better)) + 1)
    return [better | set(columns) for size in sizes for columns in itertools.combinations(tied, size)]


def question(scores, start, length, rules):
    row = [score if rules["largest"] else -score for score in scores]
    window = range(len(row))[start : start + max(length, 0)]
    given = {"starts": window.start, "lengths": min(length, len(window)), "min_length": -1, **rules}
    worst = -INF if rules["largest"] else INF
    return row, window, given, worst, {column for column in window if row[column] == worst}


@settings(max_examples=120)
@given(SCORES, st.integers(0, 1), st.integers(-1, 7), st.integers(0, 4), RULES, st.booleans(), st.booleans())
def test_masks(scores, start, length, k, rules, keep_all, boolean):
    rules = rules | ({"ties": "keep_all"} if keep_all else {})
    row, window, options, worst, hidden = question(scores, start, length, rules)
    excused = rules["nan"] == "safe" and any(math.isnan(row[column]) for column in window)
    right = [columns - (set() if boolean else hidden) for columns in right_sets(row, window, k, **rules)]
    for kept in itertools.product([False, True], repeat=len(row)):
        mask = np.array(kept) if boolean else np.where(kept, row, worst)
        shown = set(np.flatnonzero(mask if boolean else mask != worst))
        expected = shown <= set(window) if excused else shown in right
        assert passes(row, mask, ks=k, output="mask", **options) == expected


@settings(max_examples=120)
@given(SCORES, st.integers(0, 1), st.integers(-1, 7), st.integers(0, 2), RULES, st.booleans(), st.booleans())
def test_indices_with_holes_and_a_k_of_their_own(scores, start, length, k, rules, masked, wide):
    row, window, options, worst, hidden = question(scores, start, length, rules)
    count, right = min(k, len(window)), right_sets(row, window, k, **rules)
    excused = rules["nan"] == "safe" and any(math.isnan(row[column]) for column in window)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scan, "_WIDE", 1 if wide else 99)
        for answer in itertools.product(range(-1, len(row)), repeat=2):
            chosen = [index for index in answer[:count] if index >= 0]
            holes = count - len(chosen)
            if set(answer[count:]) - {-1} or len(set(chosen) & set(window)) < len(chosen) or (holes and not masked):
                expected = False
            elif holes and not excused:
                above = _above(row, window, rules, hidden)
                expected = above <= set(chosen) and len(hidden - set(chosen)) >= holes
            else:
                expected = excused or set(chosen) in right
            assert passes(row, answer, ks=k, masked=worst if masked else None, **options) == expected


def _above(row, window, rules, hidden):
    nan_wins = (rules["nan"] == "largest") == rules["largest"]
    return {column for column in window if column not in hidden and (nan_wins or not math.isnan(row[column]))}


def test_a_page_table_is_undone_for_the_window_alone():
    scores, table = [[5.0, 1, 2, 9, 8, 7]], [[40, 7, -1]]
    options = {"page_table": table, "page_size": 2, "lengths": 4}
    assert_topk(scores, [[80, 15]], **options)
    assert_topk(scores, [[14, 80, 81]], **options | {"lengths": 3, "starts": 3, "relative": True})
    for answer, words in {
        (0, 3): "in none of the window's pages",
        (80, 14): "the better index 3",
        (80, 80): "duplicate",
    }.items():
        with pytest.raises(AssertionError, match=words):
            assert_topk(scores, [answer], **options)
    for bad, words in [([[40]], "at least 2 pages"), ([[7, 7]], "one page twice"), ([[7, -1]], "outside")]:
        with pytest.raises(ValueError, match=words):
            assert_topk(scores, [[80, 15]], **options | {"page_table": bad})


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        ({"lengths": -1}, "min_length=0"),
        ({"ks": 3}, "2 slots"),
        ({"ks": -1}, "0 or more"),
        ({"output": "mask"}, "needs k= or ks="),
        ({"masked": INF}, "largest=True"),
    ],
)
def test_a_bad_argument(bad, words):
    with pytest.raises(ValueError, match=words):
        assert_topk([1.0, 2.0, 3.0], [2, 1], **bad)


class Foreign:
    """An array of another library, which has only DLPack."""

    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


def test_dlpack_arrays_are_taken_as_scores_and_as_answers():
    def kernel(scores, k):
        indices = np.argsort(scores, axis=1)[:, -k:]
        return Foreign(np.take_along_axis(scores, indices, 1)), Foreign(indices)

    assert "queued" in check_topk(kernel, k=2, max_width=40, only=["nans", "queued"]).families
    scores = Foreign(np.array([1.0, 3.0]))
    assert (passes(scores, Foreign(np.array([1]))), passes(scores, Foreign(np.array([0])))) == (True, False)


def test_the_path_for_any_device_takes_these_rules_too(monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(arrays, "as_array", lambda value: value)
    scores, ks = torch.tensor([[-INF, 0.0, -0.0, -INF]]), np.array([3])
    options = {"masked": -INF, "zeros": "signed", "ties": "lowest", "nan": "safe", "ks": ks}
    assert passes(scores, torch.tensor([[1, -1, 2]]), **options)
    assert not passes(scores, torch.tensor([[1, -1, -1]]), **options)
    assert passes(scores, scores, output="mask", **options)
    assert not passes(scores, torch.tensor([[True, True, False, True]]), output="mask", **options)
