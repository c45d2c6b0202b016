"""The test suite that any backend must pass."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import pytest

from pytest_gpt.api import load, tune
from pytest_gpt.backends import registry
from pytest_gpt.backends.protocol import Unavailable
from pytest_gpt.backends.runtime import BackendInfo, Runtime
from pytest_gpt.core.arrays import Arrays
from pytest_gpt.core.engine import Engine
from pytest_gpt.core.problem import Problem
from pytest_gpt.core.verdicts import DID_NOT_RUN
from pytest_gpt.limits.accuracy.tolerance import Tolerance
from pytest_gpt.models.source import ONNX, PT2
from pytest_gpt.report.spelling import PYTHON
from pytest_gpt.store import export

__all__ = ["BackendContract"]

_MOST_KNOBS = 16
_WIDTH = 16


class BackendContract:
    """Subclass it under a name that pytest collects, and name your entry point:

        class TestMine(BackendContract):
            backend = "mine"

    The model is two dense layers. A backend that cannot build that overrides `make_model` and `make_samples`.
    """

    backend: str
    tolerance = Tolerance("cos", 0.001)
    """What the default route must meet."""

    def make_model(self, folder: Path, formats: tuple[str, ...]) -> object:
        """Anything that `model=` takes. Files go in `folder`, which is deleted before the engine is loaded."""
        rng = np.random.default_rng(0)
        first, second = (rng.normal(0, 0.3, (_WIDTH, _WIDTH)).astype(np.float32) for _ in range(2))
        if ONNX not in formats and PT2 not in formats:
            pytest.fail(f"Override make_model and make_samples to give a .{formats[0]} model.", pytrace=False)
        return _onnx_model(first, second, folder) if ONNX in formats else _module(first, second)

    def make_samples(self) -> list[Arrays]:
        """Two or more, with other values in each."""
        rng = np.random.default_rng(1)
        return [{"x": rng.normal(size=(rows, _WIDTH)).astype(np.float32)} for rows in (8, 8, 3, 5)]

    @pytest.fixture(scope="class")
    @classmethod
    def described(cls) -> BackendInfo:
        try:
            return Runtime(registry.find(getattr(cls, "backend", None))).describe()
        except Unavailable as error:
            pytest.skip(f"{cls.backend} is not available: {error}")
        except Problem as problem:
            raise pytest.fail.Exception(PYTHON.in_full(problem, verdict=False), pytrace=False) from None

    @pytest.fixture(scope="class")
    @classmethod
    def exported(cls, described: BackendInfo, tmp_path_factory: pytest.TempPathFactory) -> Path:
        """The default route's engine, moved away from everything that it was built from."""
        folder = tmp_path_factory.mktemp("built")
        cls()._tune(folder, described).export(folder / "export")
        moved = shutil.move(folder / "export", tmp_path_factory.mktemp("moved") / "an export")
        shutil.rmtree(folder)
        return Path(moved)

    @pytest.fixture
    def bare(self, exported: Path) -> Iterator[Any]:
        """A load with none of our checks around it."""
        with ExitStack() as stack:
            yield Runtime(registry.find(self.backend)).load(Engine.of(export.read(exported)[1]), [], stack)

    def test_it_describes_itself_alike_every_time(self, described: BackendInfo) -> None:
        assert described.device.platform.runtime.removeprefix(self.backend).strip(), "version() is empty"
        assert Runtime(registry.find(self.backend)).describe() == described, "pins would go stale"

    def test_each_knob_builds_and_runs(self, described: BackendInfo, tmp_path: Path) -> None:
        knobs = [(name, knob) for name, knob in described.knobs.items() if knob.promising][:_MOST_KNOBS]
        routes = " ".join(f"{name}=[{'|'.join(knob.promising)}]" for name, knob in knobs)
        trials = self._tune(tmp_path, described, routes=routes or None, search="fast").trials
        assert [(trial.route, trial.message) for trial in trials if trial.status in DID_NOT_RUN] == []

    def test_an_export_is_as_accurate_without_its_model(
        self, described: BackendInfo, exported: Path, tmp_path: Path
    ) -> None:
        assert self._tune(tmp_path, described, engine=exported).backend == self.backend

    def test_a_call_leaves_its_inputs_alone(self, bare: Any) -> None:
        for sample, untouched in zip(self.make_samples(), self.make_samples(), strict=True):
            bare(sample)
            _assert_same(sample, untouched, "the inputs were written to")

    def test_a_call_does_not_depend_on_earlier_ones(self, bare: Any) -> None:
        first, *others = self.make_samples()
        outputs = bare(first)
        before = {name: array.copy() for name, array in outputs.items()}
        later = [bare(sample) for sample in others]
        assert any(not np.array_equal(later[0][name], before[name]) for name in before), "other inputs, same outputs"
        _assert_same(outputs, before, "a later call wrote into an earlier one's outputs")
        bare.reset()
        _assert_same(bare(first), before, "the same inputs gave other outputs; state needs a reset() that clears it")

    def test_outputs_are_the_callers_own(self, bare: Any) -> None:
        sample, untouched = self.make_samples()[0], self.make_samples()[0]
        outputs = bare(sample)
        before = {name: array.copy() for name, array in outputs.items()}
        for array in outputs.values():
            array[...] = np.ones((), array.dtype)
        _assert_same(sample, untouched, "an output shares its memory with an input")
        bare.reset()
        _assert_same(bare(sample), before, "an output shares its memory with the engine")

    def test_two_loads_work_side_by_side_and_from_any_thread(self, exported: Path, bare: Any) -> None:
        samples = self.make_samples() * 4
        # With state, the order of the calls counts.
        callers = 1 if bare.has_state else 4
        with load(exported) as kept, ThreadPoolExecutor(callers) as threads:
            with load(exported) as closed:
                expected = list(map(closed, samples))
            for outputs, alone in zip(threads.map(kept, samples), expected, strict=True):
                _assert_same(outputs, alone, "another load or thread gave other outputs")

    def _tune(self, folder: Path, described: BackendInfo, **keywords: Any) -> Any:
        model = self.make_model(folder, described.formats)
        return tune(model=model, data=self.make_samples(), tolerance=self.tolerance, backend=self.backend, **keywords)


def _assert_same(found: Arrays, expected: Arrays, fault: str) -> None:
    assert found.keys() == expected.keys(), fault
    for name, array in expected.items():
        if array.dtype.kind == "f":
            np.testing.assert_allclose(found[name], array, rtol=1e-3, atol=1e-5, err_msg=fault)
        else:
            np.testing.assert_array_equal(found[name], array, err_msg=fault)


def _onnx_model(first: Any, second: Any, folder: Path) -> Path:
    import onnx
    import onnx.parser

    model = onnx.parser.parse_model(
        f"""<ir_version: 8, opset_import: ["": 17]>
        dense (float[batch, {_WIDTH}] x) => (float[batch, {_WIDTH}] y) {{
            product = MatMul (x, first)  hidden = Relu (product)  y = MatMul (hidden, second) }}"""
    )
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, (first, second), ("first", "second")))
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def _module(first: Any, second: Any) -> Any:
    import torch

    layers = [torch.nn.Linear(_WIDTH, _WIDTH, bias=False) for _ in range(2)]
    for layer, weight in zip(layers, (first, second), strict=True):
        layer.weight.data = torch.from_numpy(weight)
    return torch.nn.Sequential(layers[0], torch.nn.ReLU(), layers[1])
