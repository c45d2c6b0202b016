"""`assert_topk` against a brute-force judge, on every path that it can take."""

import importlib.util
import math
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_gpt import assert_topk
from pytest_gpt.store.arrays import dtype_named
from pytest_gpt.topk.oracle import arrays, scan
from pytest_gpt.topk.oracle import assertion as oracle
from pytest_gpt.topk.oracle.rules import Rules

try:
    import torch
except ImportError:
    torch = None

needs_torch = pytest.mark.skipif(torch is None, reason="PyTorch is not installed")
needs_cuda = pytest.mark.skipif(not (torch and torch.cuda.is_available()), reason="no CUDA device")
needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is not installed")


def rank(score, rules):
    """Python compares its own numbers exactly. Less is better."""
    is_nan = isinstance(score, float) and math.isnan(score)
    tier, score = ((1 if rules["nan"] == "largest" else -1), 0) if is_nan else (0, score)
    return (-tier, -score) if rules["largest"] else (tier, score)


def numbers(scores):
    with np.errstate(invalid="ignore"):
        return (scores if scores.dtype.kind in "iu" else scores.astype(np.float64)).tolist()


def ranked(row, start, length, rules):
    side = -1 if rules["ties"] == "highest" else 1
    return sorted(range(start, start + length), key=lambda column: (rank(row[column], rules), side * column))


def brute_force(scores, indices, values, lengths, starts, **rules):
    for at, (row, answer, start, length) in enumerate(
        zip(numbers(scores), indices.tolist(), starts, lengths, strict=True)
    ):
        if rules["nan"] == "forbid" and any(score != score for score in row[start : start + length]):
            return False
        best = ranked(row, start, length, rules)[: len(answer)]
        chosen = [index + start * rules["relative"] for index in answer[: len(best)]]
        if set(answer[len(best) :]) - {-1} or len(set(chosen) & set(range(start, start + length))) != len(best):
            return False
        ranks = [rank(row[column], rules) for column in chosen]
        if sorted(ranks) != [rank(row[column], rules) for column in best]:
            return False
        if (rules["ties"] != "any" and set(chosen) != set(best)) or (rules["sorted"] and ranks != sorted(ranks)):
            return False
        if rules["sorted"] == "stable" and chosen != [c for c in ranked(row, start, length, rules) if c in chosen]:
            return False
        if values is not None and values[at, : len(best)].tobytes() != scores[at, chosen].tobytes():
            return False
    return True


RULES = st.fixed_dictionaries(
    {
        "relative": st.booleans(),
        "largest": st.booleans(),
        "ties": st.sampled_from(["any", "lowest", "highest"]),
        "sorted": st.sampled_from([False, False, True, "stable"]),
        "nan": st.sampled_from(["largest", "smallest", "largest", "smallest", "forbid"]),
    }
)


def question(seed, form, rules, width=10, most_k=7):
    """Scores from a few awkward values, and a right answer that is then spoilt half the time."""
    rng = np.random.default_rng(seed)
    rows, width, k = rng.integers(1, 4), rng.integers(0, width), rng.integers(0, most_k)
    one = form.inf >> 1 & form.inf
    sizes = [0, 1, one, one + 1, form.inf - 1, form.inf, min(form.inf + 1, form.top), form.top]
    pool = rng.choice(np.array(sizes + [size | ~form.top for size in sizes], form.storage), rng.integers(1, 6))
    scores = rng.choice(pool, (rows, width)).view(dtype_named(form.name))
    starts = rng.integers(0, width // 2 + 1, rows) * rng.integers(2)
    lengths = rng.integers(0, width - starts + 1) if rng.integers(2) else width - starts
    indices, values = np.full((rows, k), -1), np.zeros((rows, k), scores.dtype)
    for at, row in enumerate(numbers(scores)):
        order = ranked(row, starts[at], lengths[at], rules)
        spoil = rng.integers(4 * rows)
        if spoil == 0 and order:
            here = min(k, len(order)) - 1 if rng.integers(2) else rng.integers(len(order))
            there = min(here + rng.integers(1, 3), len(order) - 1)
            order[here], order[there] = order[there], order[here]
        best = order[:k]
        indices[at, : len(best)] = np.array(best) - starts[at] * rules["relative"]
        values[at, : len(best)] = scores[at, best]
        if spoil == 1 and k:
            indices[at, rng.integers(k)] = rng.integers(-2, width + 2)
        if spoil == 2 and k:
            values.view(form.storage)[at, rng.integers(k)] ^= rng.choice([1, ~form.top])
    return {"scores": scores, "indices": indices, "values": values if seed % 2 else None} | {
        "lengths": lengths,
        "starts": starts,
        **rules,
    }


def passes(**arguments):
    try:
        assert_topk(**arguments)
    except AssertionError:
        return False
    return True


def on(device, asked):
    return {name: arrays.to_device(v, device) if isinstance(v, np.ndarray) else v for name, v in asked.items()}


QUESTIONS = st.builds(question, st.integers(0, 1 << 30), st.sampled_from(list(arrays.FORMATS.values())), RULES)


@pytest.mark.parametrize("limits", [{}, {"_WIDE": 1, "_SPAN": 3, "_HOST_CELLS": 12}], ids=["narrow", "wide"])
@settings(max_examples=500)
@given(asked=QUESTIONS)
def test_it_agrees_with_brute_force(limits, asked):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in limits.items():
            patch.setattr(scan, name, value)
        assert passes(**asked) == brute_force(**asked)


@needs_torch
@given(asked=QUESTIONS)
def test_tensors_and_the_path_for_any_device_agree_with_brute_force(asked):
    assert passes(**on("cpu", asked)) == brute_force(**asked)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(arrays, "as_array", lambda value: value)
        patch.setattr(scan, "_DEVICE_CELLS", 4)
        assert passes(**on("cpu", asked)) == brute_force(**asked)


def test_the_questions_have_right_and_wrong_answers_under_every_rule():
    rules = {"relative": False, "largest": True, "ties": "lowest", "sorted": True, "nan": "largest"}
    broken = []
    for seed in range(600):
        try:
            assert_topk(**question(seed, arrays.FORMATS["float32"], rules))
        except AssertionError as error:
            broken.append(error.rule)
    assert set(broken) == {"window", "padding", "duplicate", "selection", "ties", "order", "values"}
    assert 100 < len(broken) < 500


@needs_cuda
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("fused", [pytest.param(True, marks=needs_triton), False])
@pytest.mark.parametrize("number", range(len(arrays.FORMATS) + 6))
def test_cuda_agrees_with_brute_force(number, fused, monkeypatch):
    if not fused:
        monkeypatch.setattr(oracle, "_wrong_rows", lambda claim, fuse: scan.wrong_rows(claim))
    rules = {
        "relative": number % 4 == 1,
        "largest": number % 5 < 3,
        "ties": ["any", "lowest", "highest"][number % 3],
        "sorted": [False, True, "stable"][number // 2 % 3],
        "nan": ["largest", "smallest", "forbid"][(number + number // 3) % 3],
    }
    form = list(arrays.FORMATS.values())[number % 12 if number < 12 else number % 4]
    questions = [question(2 * seed + number % 2, form, rules) for seed in range(150)]
    questions += [question(2 * seed + number % 2, form, rules, 20_000, 2500) for seed in range(6)]
    verdicts = [brute_force(**asked) for asked in questions]
    assert [passes(**on("cuda", asked)) for asked in questions] == verdicts
    assert set(verdicts) == {True, False}


@needs_cuda
@pytest.mark.filterwarnings("error")
def test_cuda_takes_views_and_more_cells_than_32_bits_can_count():
    scores = torch.randn(300, 1000, device="cuda")
    for view in (scores.T, scores[::2, 1::3], scores[:1].expand(5, -1)):
        assert_topk(view, view.topk(9).indices)
        assert not passes(scores=view, indices=view.topk(10).indices[:, 1:])
    scores = torch.zeros(2100, 1 << 20, dtype=torch.int8, device="cuda")
    indices = torch.arange(4, device="cuda").expand(2100, -1)
    assert_topk(scores, indices, ties="lowest")
    scores[-1, -1] = 1
    with pytest.raises(AssertionError, match=r"row 2099: selection: .* index 1048575 "):
        assert_topk(scores, indices)


def test_one_ulp_is_enough_and_the_message_shows_it():
    scores = np.array([1, 1, 1 + 2**-23], np.float32)
    assert_topk(scores, [0, 2])
    assert_topk(scores, [2, 1])
    with pytest.raises(AssertionError) as caught:
        assert_topk(scores, [0, 1])
    assert str(caught.value) == (
        "row 0: selection: index 0 (score 1.0) was chosen, and the better index 2 (score 1.0000001) was not"
    )


@needs_torch
def test_it_stays_exact_when_subnormals_are_flushed():
    scores = np.zeros(5000, np.float32)
    scores.view(np.int32)[7] = 1
    if not torch.set_flush_denormal(True):
        pytest.skip("this CPU cannot flush subnormals")
    try:
        assert (passes(scores=scores, indices=[7]), passes(scores=scores, indices=[0])) == (True, False)
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.parametrize(
    ("indices", "more", "words"),
    [
        (None, {}, "indices is None"),
        ([[2, 1]], {"k": 1}, r"shape \(1, 2\), not \(1, 1\)"),
        ([2], {}, r"shape \(1,\), not \(1, k\)"),
        ([[2.0]], {}, "dtype float64"),
        ([[True]], {}, "dtype bool"),
        ([[2]], {"values": np.float32([[3]])}, "values has dtype float32"),
        ([[2]], {"values": [3.0]}, "values has shape"),
        (np.array([[0, 2**64 - 1]], np.uint64), {"lengths": 1}, "padding"),
        ([[]], {"k": 1}, "shape"),
    ],
)
def test_a_malformed_answer_is_wrong(indices, more, words):
    with pytest.raises(AssertionError, match=words):
        assert_topk([[1.0, 2.0, 3.0]], indices, **more)


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        ({"scores": np.zeros((1, 1, 3))}, "reshape"),
        ({"scores": None}, "shape"),
        ({"scores": np.zeros((1, 3), bool)}, "bool cannot be ranked"),
        ({"scores": np.ma.zeros((1, 3))}, "masked"),
        ({"k": -1}, "k takes"),
        ({"k": 1.0}, "k takes"),
        ({"lengths": [4]}, "lengths holds 4"),
        ({"lengths": [1, 2]}, "one a row"),
        ({"lengths": [1.0]}, "float64"),
        ({"starts": -1}, "starts holds -1"),
        ({"starts": 2, "lengths": 2}, r"window \[2, 4\)"),
        ({"ties": "first"}, "'lowest'"),
        ({"sorted": "yes"}, "'stable'"),
        ({"largest": "False"}, "largest="),
        ({"nan": None}, "'forbid'"),
    ],
)
def test_a_bad_argument_is_a_value_error_even_beside_a_wrong_answer(bad, words):
    with pytest.raises(ValueError, match=words):
        assert_topk(**{"scores": [[1.0, 2.0, 3.0]], "indices": None, **bad})


def test_views_byte_orders_and_empty_answers():
    scores = np.random.default_rng(0).normal(size=(4, 6000))
    for view in (scores[:, ::-2], scores.T[:9], scores.astype(">f4")):
        best = np.argsort(-view.astype(float), axis=1)
        assert (passes(scores=view, indices=best[:, :2]), passes(scores=view, indices=best[:, 1:3])) == (True, False)
    assert_topk([1.0], [], values=[])
    assert_topk(np.zeros((0, 3)), np.zeros((0, 2), int))


@pytest.mark.parametrize("shape", [(64, 1 << 18), (1 << 16, 256)])
def test_memory_does_not_grow_with_the_batch(shape):
    scores, indices = np.zeros(shape, np.float32), np.broadcast_to(np.arange(8), (shape[0], 8))
    tracemalloc.start()
    try:
        oracle.judge(scores, indices, 8, None, None, None, Rules(ties="lowest"))
        assert tracemalloc.get_traced_memory()[1] < scores.nbytes / 3
    finally:
        tracemalloc.stop()


def test_it_holds_under_python_dash_o_and_loads_no_runtime():
    code = """if True:
        import sys, pytest_gpt
        for call in (lambda: pytest_gpt.assert_topk([1, 2], [0]),
                     lambda: pytest_gpt.check_topk(lambda s, k: None, k=1, only="zeros", save_to=False)):
            try:
                call()
            except AssertionError:
                print("caught")
        print({"torch", "onnx", "onnxruntime", "pytest"} & set(sys.modules))"""
    done = subprocess.run([sys.executable, "-O", "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["caught", "caught", "set()"]
