"""Long outputs are judged in blocks, with the same results."""

import io
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_gpt import Tolerance
from pytest_gpt.limits.accuracy import flat_columns, judging, metrics
from pytest_gpt.limits.accuracy.flat_columns import FlatColumns
from pytest_gpt.limits.accuracy.rules import rules_for
from pytest_gpt.limits.accuracy.tolerance import METRICS
from pytest_gpt.store.arrays import dtype_named
from pytest_gpt.worker import wire

TOLERANCES = [*(Tolerance(metric, 0.1) for metric in (*METRICS, "labels")), Tolerance("overlap", 0.1, k=2)]
INDICES = Tolerance("indices", 0, scores="scores")


def judged(tolerance, output, reference, **inputs):
    (finding,) = judging.judge(rules_for(tolerance, ["y"]), {"y": output}, {"y": reference}, inputs)
    return finding


def flat_warnings(*pairs):
    flat = FlatColumns()
    for output, reference in pairs:
        flat.add({"y": output}, {"y": reference})
    return flat.warnings()


def peak(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@settings(max_examples=60)
@given(
    st.integers(0, 999),
    st.tuples(st.integers(0, 4), st.integers(1, 7)),
    st.sampled_from(["float32", "float64", "bfloat16", "int64", "uint8", "complex64"]),
    st.integers(1, 5),
)
def test_blocks_of_any_size_give_what_the_whole_gives(seed, shape, dtype, block):
    random = np.random.default_rng(seed)
    output, reference = pair = random.integers(-2, 3, (2, *shape)).astype(dtype_named(dtype))
    if "float" in dtype:
        pair[:, random.random(shape) < 0.1] = -np.inf
    if "complex" in dtype:
        pair.imag = random.integers(-2, 3, pair.shape)
    chosen, best = random.integers(-1, shape[1], (2, shape[0], 2))

    def results():
        findings = [judged(t, output, reference) for t in TOLERANCES[: len(METRICS) if "complex" in dtype else None]]
        return [*findings, judged(INDICES, chosen, best, scores=reference.real)], flat_warnings(pair)

    whole, warnings = results()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(metrics, "BLOCK", block)
        assert results() == ([replace(f, loss=pytest.approx(f.loss, rel=1e-12, abs=1e-14)) for f in whole], warnings)


@pytest.mark.parametrize("shape", [(1, 100_000), (1000, 100)])
def test_judging_takes_less_memory_than_the_output(shape, monkeypatch):
    monkeypatch.setattr(metrics, "BLOCK", 2048)
    monkeypatch.setattr(flat_columns, "MOST_COLUMNS", 2048)
    output, reference = np.random.default_rng(0).random((2, *shape), np.float32)
    chosen = output.argmax(axis=1)[:, None]
    assert peak(lambda: [judged(tolerance, output, reference) for tolerance in TOLERANCES]) < output.nbytes
    assert peak(lambda: judged(INDICES, chosen, chosen, scores=reference)) < output.nbytes
    assert peak(lambda: flat_warnings((output, reference))) < output.nbytes


def test_an_axis_whose_length_varies_has_no_columns():
    pairs = [(np.zeros((2, 1000 + more)), np.eye(2, 1000 + more)) for more in range(50)]
    assert "columns 0, 1 of" in flat_warnings(pairs[0], pairs[0])[0]
    assert not flat_warnings(pairs[0], pairs[1], pairs[0])
    assert peak(lambda: flat_warnings(*pairs)) < 2 * peak(lambda: flat_warnings(pairs[0]))


def test_an_array_is_sent_without_a_copy(tmp_path):
    long = np.ones(1_000_000, np.float32)
    with (tmp_path / "pipe").open("wb") as pipe:
        assert peak(lambda: wire.send(pipe, long)) < long.nbytes / 2
    grid = np.arange(6).reshape(2, 3)
    for array in (grid.T, grid[0, ::2], grid[:0], np.array(True), grid.astype(dtype_named("bfloat16"))):
        wire.send(pipe := io.BytesIO(), array)
        back = wire.receive(io.BytesIO(pipe.getvalue()))
        assert (back.dtype, back.shape, back.tolist()) == (array.dtype, array.shape, array.tolist())
