"""`check_topk` on kernels that are right, and what it says of those that are not."""

import hashlib
import itertools
import json
import re
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import pytest_gpt
from pytest_gpt import check_topk, replay_topk
from pytest_gpt.topk.cases import build, plan, schedules, suite
from pytest_gpt.topk.cases.families import VALUES
from pytest_gpt.topk.oracle import arrays

from support import parsed

SMALL = {"max_width": 200, "max_rows": 9}


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def partition(scores, k):
    return np.argpartition(scores, -k, axis=1)[:, -k:]


def stable(scores, k):
    """Best first, NaN largest, and ties to the highest index."""
    return np.argsort(scores, axis=1, kind="stable")[:, ::-1][:, :k]


def complete(scores, k, lengths, starts, hint=None, out=None):
    out = np.empty((len(scores), k), int) if out is None else out
    out[:] = -1
    for row, (start, length) in enumerate(zip(starts, lengths, strict=True)):
        out[row, : min(k, length)] = stable(scores[row : row + 1, start : start + length], k)[0]
    return out


def coarse(scores, k):
    with np.errstate(all="ignore"):
        return stable(scores.astype(np.float16), k)


def failure(kernel, **options):
    with pytest.raises(AssertionError) as caught:
        check_topk(kernel, **{"k": 4, **SMALL, **options})
    return str(caught.value)


def test_numpy_passes_and_the_result_says_what_was_left_out():
    result = check_topk(partition, k=64)
    assert set(result.families) == {*VALUES, "overflow", "widths", "rows", "layout", "state", "repeat", *plan.ADDED}
    assert "cases with lengths=, cases with starts=, cases with hint=, cases with out= (the kernel" in str(result)
    assert "widths over 65,536" in result.left_out
    assert not list(Path().iterdir())


def test_torch_passes():
    torch = pytest.importorskip("torch")
    assert "nans" in check_topk(torch.topk, k=64, device="cpu", sorted=True).families
    options = {"k": [1, 7], "device": "cpu", "dtypes": [torch.bfloat16, "fp16", np.int64], "largest": False, **SMALL}
    assert check_topk(lambda scores, k: torch.topk(scores, k, largest=False).indices, **options).cases


def test_onnx_runtime_passes_where_there_is_no_nan():
    model = parsed("top (float[r, w] x, int64[1] k) => (float[r, n] v, int64[r, n] i) { v, i = TopK (x, k) }")
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), settings, ["CPUExecutionProvider"])

    def kernel(scores, k):
        return session.run(None, {"x": scores, "k": np.array([k])})

    assert check_topk(kernel, k=64, nan="forbid", ties="lowest", sorted="stable").left_out["nans"] == 'nan="forbid"'


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [name for name in arrays.FORMATS if name != "bfloat16"])
def test_every_dtype_passes_every_level_with_every_argument(dtype):
    rules = {"relative": True, "ties": "highest", "sorted": "stable", "determinism": suite.LEVELS}
    result = check_topk(complete, k=3, dtypes=dtype, skip=plan.CUDA_PROBES, max_width=40, max_rows=4, **rules)
    assert {"hints", "any_hint", "batch", "dirty_out", "origin"} < set(result.families)


def test_declared_limits_hold_in_every_call_and_while_shrinking():
    seen = set()

    def kernel(scores, k, lengths, hint):
        with np.errstate(invalid="ignore"):
            has_special = bool(np.isnan(scores).any() or np.isinf(scores).any())
        facts = scores.flags.c_contiguous, scores.ctypes.data % 16, scores.shape[1] % 64, lengths.dtype.name
        seen.add((*facts, 128 <= scores.shape[1] <= 1000, len(scores) <= 2, has_special))
        return coarse(scores, k)

    limits = {"min_width": 100, "max_width": 1000, "width_multiple": 64, "max_rows": 2, "contiguous": True}
    text = failure(kernel, alignment=16, nan="forbid", skip="infinities", index_dtype="int64", **limits)
    assert seen == {(True, 0, 0, "int64", True, True, False)}
    for words in ("widths that 64 does not divide", "misaligned rows", "strided views", "infinities (skip=)"):
        assert words in text


def test_a_named_boundary_is_tried_as_a_width_a_length_a_batch_and_a_count_of_ties():
    seen = set()

    def kernel(scores, k, lengths):
        seen.update({("rows", len(scores)), ("width", scores.shape[1]), *(("length", n) for n in lengths)})
        seen.update(("ties", count) for count in (scores == 1).sum(1))
        return complete(scores, k, lengths, 0 * lengths)

    check_topk(kernel, k=4, boundaries=77, max_width=400, max_rows=100, only=["widths", "rows", "overflow", "ragged"])
    assert set(itertools.product(["rows", "width", "length", "ties"], [76, 77, 78])) < seen


def test_inputs_follow_from_the_seed_and_not_from_the_selection():
    def digests(**options):
        declared = suite.declare({"k": 4, **SMALL, **options})
        return {case.name: build.build(case, declared, "stale").digest() for case in plan.plan(declared).cases}

    assert digests(only="rows").items() < digests().items()
    assert not digests(only="normal").items() & digests(only="normal", seed=1).items()


def test_the_cases_of_version_0_2_keep_their_names_and_inputs():
    """Or pinned answers would go stale."""
    declared = suite.declare({"k": 4, "max_width": 200, "max_rows": 40})
    cases = [case for case in plan.plan(declared).cases if case.family not in plan.ADDED]
    text = " ".join(case.name + build.build(case, declared, case.hint).digest() for case in cases)
    assert hashlib.sha256(text.encode()).hexdigest()[:16] == "18c43a54d642abe6"


def test_skipped_families_reach_no_window_in_any_probe_or_while_shrinking():
    def ordinary_only(scores, k, lengths):
        inside = scores[np.arange(scores.shape[1]) < lengths[:, None]]
        if not (abs(inside) < 10).all():
            pytest.fail("poison in a window")
        return complete(scores, k, lengths, 0 * lengths)

    def one_short(scores, k, lengths):
        return ordinary_only(scores, k, np.maximum(lengths - 1, 0))

    options = {"skip": [*set(VALUES) - {"normal"}, "overflow"], "determinism": "batch", **SMALL}
    assert {"state", "repeat", "batch", "queued"} < set(check_topk(ordinary_only, k=4, **options).families)
    assert "shrunk   to 1 x" in failure(one_short, only="poison", **options)


def test_a_block_gets_a_short_row_between_long_ones_whatever_the_number_of_blocks():
    def strides(most_rows):
        batches = [schedules.long_rows(name, rows) for rows, name in schedules.batches(132) if rows <= most_rows]
        return {
            n
            for long in batches
            for n in range(1, 133)
            if (long[: -2 * n] & ~long[n:-n][: len(long[2 * n :])] & long[2 * n :]).any()
        }

    for most_rows in (4, 8, 16, 32):
        assert strides(most_rows) == set(range(1, most_rows // 2))
    assert strides(1024) == set(range(1, 133))


@pytest.mark.parametrize(
    "answer", [lambda scores: stable(scores, 4), lambda scores: {}["k"]], ids=["ignores", "raises"]
)
def test_a_kernel_for_one_k_passes_and_the_others_are_listed(answer):
    result = check_topk(lambda scores, k: stable(scores, k) if k == 4 else answer(scores), k=4, **SMALL)
    assert "other_k" not in result.families
    assert "refused" in result.left_out["other_k-k5-float32-3x200"]


def test_one_report_lists_every_family_and_its_line_replays_a_small_case():
    text = failure(coarse, max_width=5000)
    assert {"coarse", "ulp", "scales", "limits"} < set(text.splitlines()[0].partition("in: ")[2].split(", "))
    assert re.findall(r"shrunk +to (\d+ x \d+)", text) == ["1 x 5"] * 4
    line = re.search(r"again +(.*)", text)[1]
    with pytest.raises(AssertionError, match=r"row 0: selection: .* \(saved from "):
        eval(line, {"pytest_gpt": pytest_gpt, "coarse": coarse})
    eval(line, {"pytest_gpt": pytest_gpt, "coarse": stable})
    with np.load(next(Path(".topk_failures").glob("*.npz")), allow_pickle=False) as stored:
        assert stored["scores"].shape == (1, 5)


def test_a_saved_case_keeps_its_windows_dtype_and_probe():
    def kernel(scores, k, lengths):
        return stable(scores.astype(np.float32), k)

    with np.errstate(invalid="ignore"):
        failure(kernel, only="poison", dtypes="bf16", save_to="a b'c")
        (path,) = Path("a b'c").glob("*.npz")
        with pytest.raises(AssertionError, match="window"):
            replay_topk(kernel, path)
    with pytest.raises(ValueError, match="takes lengths"):
        replay_topk(stable, path)
    failure(alternating(), only="repeat", save_to="race")
    with pytest.raises(AssertionError, match='determinism "set"'):
        replay_topk(alternating(), next(Path("race").glob("*.npz")))


def test_a_file_that_is_no_saved_case_is_refused():
    np.savez("pickled.npz", case=np.array([{}]))
    np.savez("newer.npz", case=json.dumps({"format": 3}))
    Path("text.npz").write_text("text")
    for name, words in {"pickled": "pickle", "newer": "format is 3", "text": "zip", "absent": "No such"}.items():
        with pytest.raises(ValueError, match=f"{name}.npz is not a case .*{words}"):
            replay_topk(stable, f"{name}.npz")


def test_a_case_that_cannot_be_saved_or_repeated_still_fails():
    Path("file").touch()
    assert "Give another folder" in failure(coarse, only="ulp", save_to="file/x")
    calls = itertools.count()
    text = failure(lambda scores, k: stable(scores, k) if next(calls) else None, only="nans")
    assert "does not fail every time" in text
    assert "nan=" not in text


def test_the_message_names_the_nan_policy_that_fits():
    def nan_last(scores, k):
        return np.argsort(-scores, axis=1, kind="stable")[:, :k]

    assert 'nan="smallest" fits' in failure(nan_last)
    assert 'nan="largest" fits' in failure(stable, nan="smallest")
    assert 'nan="safe" fits' in failure(lambda scores, k: stable(np.where(np.isnan(scores), 0, scores), k))
    assert "nan=" not in failure(coarse)
    assert "nans" in check_topk(nan_last, k=4, nan="smallest", **SMALL).families


def lowest_ties(scores, k):
    return scores.shape[1] - 1 - stable(scores[:, ::-1], k)


def alternating(other=lowest_ties):
    calls = itertools.count()
    return lambda scores, k: (stable if next(calls) % 3 else other)(scores, k)


def by_batch(scores, k):
    return (stable if len(scores) > 1 else lowest_ties)(scores, k)


def by_hint(scores, k, hint):
    return (stable if hint.any() else lowest_ties)(scores, k)


@pytest.mark.parametrize(
    ("kernel", "passes", "fails", "words"),
    [
        (alternating(), "valid", "values", r'determinism "values": the chosen scores had'),
        (alternating(), "valid", "set", r'determinism "set": index .* gave way to'),
        (alternating(lambda s, k: stable(s, k)[:, ::-1]), "set", "order", r"slot 0 held index \d+ and now"),
        (by_batch, "order", "batch", r"with the first row repeated: row 0: determinism"),
        (by_hint, ["order", "batch"], "context", r'with the "zero" hint: row 0: determinism'),
    ],
)
def test_each_level_fails_what_the_one_before_lets_pass(kernel, passes, fails, words):
    options = {"skip": plan.CUDA_PROBES, "max_width": 64, "max_rows": 7}
    check_topk(kernel, k=4, determinism=passes, **options)
    assert re.search(words, failure(kernel, determinism=fails, **options))


def test_the_values_level_lets_equal_bits_swap():
    assert (
        "repeat"
        in check_topk(
            alternating(), k=4, determinism="values", skip=["zeros", "nans"], dtypes="int16", **SMALL
        ).families
    )


def test_a_probe_that_cannot_run_is_visible():
    with pytest.warns(UserWarning, match=r'graph \(it needs device="cuda"\)'):
        assert "graph" in check_topk(stable, k=4, determinism="context", **SMALL).left_out


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        (lambda s, k: 1 / 0, r"raised ZeroDivisionError: division by zero \(at .*test_check.py:\d+\)"),
        (lambda s, k: None, "indices is None"),
        (lambda s, k: stable(s, k)[0], r"indices has shape \(4,\)"),
        (lambda s, k: stable(s, k + 1), r"not \(3, 4\)"),
        (lambda s, k: stable(s, k) * 1.0, "dtype float64"),
        (lambda s, k: (stable(s, k), s[:, :k]), "dtype float32, not an integer"),
        (lambda s, k: (1, 2, 3), "shape"),
        (lambda s, k, out: stable(s, k), "out was never written"),
        (lambda s, k, out: out.fill(0) or stable(s, k), "differs from the indices"),
    ],
)
def test_a_broken_kernel_fails_with_the_case_named(kernel, words):
    text = failure(kernel, only="normal")
    assert re.search(words, text)
    assert "normal-k4-float32-3x9" in text


@pytest.mark.parametrize(
    ("bad", "error", "words"),
    [
        ({"kernel": None}, TypeError, "must be a function"),
        ({"kernel": lambda scores: 0}, TypeError, "cannot be called"),
        ({"kernel": lambda scores, k, seq_lens: 0}, TypeError, "seq_lens"),
        ({"k": 0}, ValueError, "k takes"),
        ({"k": []}, ValueError, "nothing would be checked"),
        ({"k": 65_536}, ValueError, "Raise max_width"),
        ({"dtype": "float16"}, TypeError, "Did you mean dtypes"),
        ({"dtypes": "complex64"}, ValueError, "cannot be ranked"),
        ({"dtypes": []}, ValueError, "nothing would be checked"),
        ({"determinism": "strict"}, ValueError, "'order'"),
        ({"determinism": []}, ValueError, "nothing would be checked"),
        ({"ties": "first"}, ValueError, "'lowest'"),
        ({"device": "gpu"}, ValueError, '"cuda"'),
        ({"device": "cuda:99"}, ValueError, "cuda:99"),
        ({"only": "platau"}, ValueError, "Did you mean plateau"),
        ({"only": []}, ValueError, "nothing would be checked"),
        ({"only": "padding"}, ValueError, "lacks an argument"),
        ({"only": "batch"}, ValueError, "does not list"),
        ({"only": "graph", "determinism": "context"}, ValueError, "cuda"),
        ({"skip": plan.FAMILIES}, ValueError, "nothing would be checked"),
        ({"skip": [1]}, TypeError, "takes names"),
        ({"alignment": 3}, ValueError, "alignment=3"),
        ({"boundaries": 70_000}, ValueError, "Raise max_width"),
        ({"timeout": 0}, ValueError, "timeout takes seconds"),
        ({"timeout": 5, "isolate": False}, ValueError, "needs isolation"),
        ({"scale": "large"}, ValueError, "'serving'"),
        ({"masked": -1e30}, ValueError, r'float\("-inf"\)'),
        ({"ties": "keep_all"}, ValueError, 'needs output="mask"'),
        ({"output": "mask", "sorted": True}, ValueError, "no order"),
        ({"kernel": lambda scores, k, out: 0, "output": "mask"}, TypeError, "takes out"),
        ({"min_length": 0.5}, ValueError, "whole number"),
        ({"page_size": 0}, ValueError, "page_size takes"),
        ({"repeats": 1}, ValueError, "5 or more"),
        ({"save_to": None}, TypeError, "False"),
    ],
)
def test_a_bad_argument_is_no_assertion_error(bad, error, words):
    with pytest.raises(error, match=words):
        check_topk(**{"kernel": stable, "k": 4, **bad})
