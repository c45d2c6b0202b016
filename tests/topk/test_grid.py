"""`compare_kernels`, on a clock that only the kernels move."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest

from pytest_gpt import compare_kernels
from pytest_gpt.topk.speed import stopwatch

GRID = {"k": 4, "widths": [64, 256], "batches": [1, 20], "families": "normal", "pairs": 4}


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, log=[])
    monkeypatch.setattr(stopwatch, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(stopwatch, "cache_bytes", lambda device: 64)
    monkeypatch.setattr(stopwatch.Stopwatch, "_evict", lambda self: clock.log.append("-"))

    def kernel(name, seconds):
        def run(scores, k):
            clock.log.append(name)
            clock.now += seconds(scores) if callable(seconds) else seconds
            return right(scores, k)

        return run

    clock.kernel = kernel
    return clock


def right(scores, k):
    return np.argsort(scores, axis=1)[:, -k:]


def slow_when_ragged(scores):
    return 4 if scores.shape == (20, 256) and np.isinf(scores).any() else 1


def test_the_figures_and_where_the_floor_is(clock):
    result = compare_kernels(clock.kernel("c", slow_when_ragged), clock.kernel("b", 2), **GRID)
    assert (len(result.cells), result.floor, result.win_rate, result.slower) == (12, 0.5, 10 / 12, 2)
    assert result.geomean == pytest.approx(2 ** (8 / 12))
    floors = {mix: part.floor for mix, part in result.by("lengths").items()}
    assert floors == {"uniform": 2, "ragged": 0.5, "bimodal": 0.5}
    assert "Worst:\n  0.500x at normal, ragged, 20 x 256, k=4 (4000 ms against 2000 ms)" in str(result)
    assert "width 256 6 1.260 0.500 66.7% 2" in " ".join(str(result).split())


@pytest.mark.parametrize(
    ("limit", "met", "missed"),
    [("min_geomean", 1.5, 1.6), ("min_floor", 0.5, 0.6), ("min_win_rate", 0.8, 0.9), ("max_slower", 2, 1)],
)
def test_each_figure_can_be_held_to_a_limit(clock, limit, met, missed):
    kernels = clock.kernel("c", slow_when_ragged), clock.kernel("b", 2)
    compare_kernels(*kernels, **GRID, **{limit: met})
    with pytest.raises(AssertionError, match=rf"too slow: .*, limit {missed}\n(.|\n)*Worst"):
        compare_kernels(*kernels, **GRID, **{limit: missed})


ONE_CELL = GRID | {"widths": 64, "batches": 1, "lengths": "uniform"}


def test_a_cell_is_checked_then_warmed_then_timed_in_turns_on_a_cold_cache(clock):
    compare_kernels(clock.kernel("c", 1), clock.kernel("b", 1), **ONE_CELL)
    assert "".join(clock.log) == "cb" + "cbcb" + "-c-b-b-c" * 2


def test_a_burst_of_noise_does_not_fail_the_floor(clock):
    noisy = clock.kernel("c", lambda scores: 9 if len(clock.log) < 24 else 1)
    assert compare_kernels(noisy, clock.kernel("b", 2), **ONE_CELL, min_floor=1).floor == 2


def test_lengths_are_ragged_and_ninety_ten_and_a_hint_is_half_right():
    seen = []

    def kernel(scores, k, lengths, hint, out):
        out[:] = right(scores, k)
        seen.append((sorted(lengths), np.mean([np.isin(*pair).mean() for pair in zip(hint, out, strict=True)])))

    compare_kernels(kernel, right, **GRID | {"widths": 256, "batches": 20})
    (uniform, hits), (ragged, _), (bimodal, _) = seen[:: len(seen) // 3]
    assert (uniform, len(set(ragged)), bimodal) == ([256] * 20, 20, [16] * 18 + [256] * 2)
    assert 0.3 < hits < 0.7


def sorts_in_place(scores, k):
    scores.sort()
    return right(scores, k)


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        (lambda s, k: right(s[:, :128], k), "uniform, 1 x 256, k=4: row 0: selection"),
        (lambda s, k: None, "uniform, 1 x 64, k=4: shape"),
        (lambda s, k: 1 / 0, ".*raised ZeroDivisionError"),
        (sorts_in_place, ".*wrote to scores"),
    ],
)
def test_a_wrong_kernel_fails_on_either_side(wrong, words):
    for role, kernels in {"candidate": (wrong, right), "baseline": (right, wrong)}.items():
        with pytest.raises(AssertionError, match=f"the {role} is wrong at normal, {words}"):
            compare_kernels(*kernels, **GRID)


def test_captured_scores_join_the_grid(tmp_path):
    scores = np.random.default_rng(0).normal(size=(3, 50)).astype("f2")
    np.save(tmp_path / "a.npy", scores[0])
    np.savez(tmp_path / "b.npz", scores=scores, lengths=[50, 2, 9], hint=np.full((3, 4), 7))
    seen = set()

    def kernel(scores, k, lengths, hint):
        seen.add((scores.dtype.name, tuple(lengths), bool((hint == 7).all())))
        return np.where(np.arange(k) < lengths[:, None], right(scores, k)[:, ::-1], -1)

    result = compare_kernels(kernel, right, k=4, batches=4, families=[], captured=sorted(tmp_path.iterdir()))
    assert [(cell.family, cell.lengths) for cell in result.cells] == [("a.npy", "uniform"), ("b.npz", "captured")]
    assert seen == {("float16", (50,) * 4, False), ("float16", (50, 2, 9, 50), True)}


def test_tensors_are_timed_too():
    torch = pytest.importorskip("torch")
    assert len(compare_kernels(torch.topk, torch.topk, **GRID, device="cpu", dtype=torch.bfloat16).cells) == 12


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        ({"families": []}, "nothing would be checked"),
        ({"batches": []}, "nothing would be checked"),
        ({"families": "gauss"}, "'normal'"),
        ({"families": "nans", "nan": "forbid"}, "not allowed"),
        ({"lengths": "short"}, "'bimodal'"),
        ({"k": [4, 512]}, "Every k needs a width"),
        ({"min_floor": float("nan")}, "above 0"),
        ({"min_win_rate": 67}, "up to 1"),
        ({"cuda_graph": True}, "cuda"),
        ({"captured": "absent.npy"}, "does not exist"),
        ({"captured": "scores.pt"}, ".safetensors"),
        ({"captured": "two.npz"}, "Name one array scores"),
        ({"captured": "cube.npy"}, r"cube.npy: scores has shape \(2, 2, 9\)"),
        ({"captured": "long.npz"}, "long.npz: row 0: lengths holds 10"),
    ],
)
def test_a_bad_argument_is_a_value_error(bad, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("two.npz", a=[1.0], b=[2.0])
    np.save("cube.npy", np.zeros((2, 2, 9)))
    np.savez("long.npz", scores=np.zeros((1, 9)), lengths=[10])
    with pytest.raises(ValueError, match=words):
        compare_kernels(right, right, **GRID | bad)


def test_a_cell_has_an_interval_once_it_has_enough_pairs(clock):
    times = itertools.cycle([1, 2, 4])
    kernels, cell = (clock.kernel("c", 1), clock.kernel("b", lambda scores: next(times))), {"widths": 64, "batches": 1}
    (found,) = compare_kernels(*kernels, **GRID | cell | {"pairs": 12, "lengths": "uniform"}).cells
    assert (found.low, found.ratio, found.high) == pytest.approx((1, 2, 4))
    assert "interval 1.000-4.000" in str(found)
    assert {(found.low, found.high) for found in compare_kernels(*kernels, **GRID | cell).cells} == {(0, np.inf)}


def test_a_wrong_baseline_can_be_marked_and_a_wrong_candidate_cannot(clock):
    def wrong_when_wide(scores, k):
        return right(scores[:, :64], k)

    result = compare_kernels(clock.kernel("c", 1), wrong_when_wide, on_wrong="mark", **GRID)
    assert (len(result.cells), {cell.width for cell in result.marked}) == (12, {256})
    assert f"The baseline is wrong in {len(result.marked)} cells" in str(result)
    with pytest.raises(AssertionError, match="the candidate is wrong"):
        compare_kernels(wrong_when_wide, right, on_wrong="mark", **GRID)
    with pytest.raises(AssertionError, match=r"the baseline is wrong .* not an array"):
        compare_kernels(right, lambda scores, k: None, on_wrong="mark", **GRID)
