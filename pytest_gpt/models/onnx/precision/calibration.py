"""The ranges that tensors take on `data`. The source model runs once for all the routes of a guard."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
from filelock import FileLock
from onnx import helper, numpy_helper

from pytest_gpt.core import files
from pytest_gpt.core.arrays import Array
from pytest_gpt.core.identity import digest
from pytest_gpt.core.job import Job
from pytest_gpt.core.problem import reason
from pytest_gpt.models.onnx import custom_operators, onnx_files
from pytest_gpt.models.onnx.precision import graph as edit
from pytest_gpt.store.arrays import Archive

_BINS = 2048
_LEVELS = 128
_PERCENTILE = 99.999
_MOST_ROWS = 2048
_ROWS_OF_A_CALL = 256


class CannotCalibrate(Exception):
    """ONNX Runtime does not load the source model, as when it has an operator of a plugin."""


class Calibration:
    def __init__(self, job: Job, source: Callable[[], onnx.ModelProto], by_channel: Mapping[str, bool]) -> None:
        """`by_channel` has every tensor that any route may ask about, and whether its last axis has the channels."""
        self._job = job
        self._source = source
        self._by_channel = by_channel

    def ranges(self) -> dict[str, Array]:
        """Each tensor's least and greatest finite values, as two rows. One that `data` never reaches is absent."""

        def measure() -> dict[str, Array]:
            found: dict[str, Array] = {}
            for name, values in self._tensors():
                channels = values.shape[-1] if self._by_channel[name] else 1
                rows = np.where(np.isfinite(values), values, 0).reshape(-1, channels)
                extremes = np.stack([rows.min(0), rows.max(0), *found.get(name, ())])
                found[name] = np.stack([extremes.min(0), extremes.max(0)])
            return found

        return self._kept("ranges", measure)

    def limits(
        self, method: str, tops: Mapping[str, float], divisors: Mapping[str, Array], key: str
    ) -> dict[str, Array]:
        """The magnitude beyond which each tensor is better clipped, once it is divided by its divisor.

        `tops` has the greatest such magnitude of each. `key` stands for the divisors in the name of the cached file.
        """

        def measure() -> dict[str, Array]:
            counts = {name: np.zeros(_BINS) for name, top in tops.items() if top > 0}
            for name, values in self._tensors():
                if name not in counts:
                    continue
                if name in divisors:
                    magnitudes = np.abs(values / divisors[name])
                else:
                    magnitudes = np.abs(values[np.isfinite(values)])
                histogram, _ = np.histogram(np.minimum(magnitudes / tops[name], 1), _BINS, (0, 1))
                counts[name] += histogram
            kept_bins = {"entropy": least_divergent, "percentile": _percentile}[method]
            return {name: np.array(tops[name] * kept_bins(own) / _BINS) for name, own in counts.items()}

        return self._kept(f"{method} {key}", measure)

    def rows(self) -> dict[str, Array]:
        """Some rows of each tensor whose last axis has the channels.

        They come from every second sample. Weights that are fitted to them do better there than on other inputs, so
        the samples in between are what holds the engine to its tolerance.
        """

        def measure() -> dict[str, Array]:
            found: dict[str, list[Array]] = {}
            for name, values in self._tensors(step=2):
                rows = np.nan_to_num(values, posinf=0, neginf=0).reshape(-1, values.shape[-1])
                room = _MOST_ROWS - sum(map(len, found.setdefault(name, [])))
                if self._by_channel[name] and room > 0:
                    found[name].append(rows[:: math.ceil(len(rows) / min(room, _ROWS_OF_A_CALL))].copy())
            return {name: np.concatenate(pieces) for name, pieces in found.items() if pieces}

        return self._kept("rows", measure)

    def _kept(self, what: str, measure: Callable[[], dict[str, Array]]) -> dict[str, Array]:
        """What `measure` returns, cached in a file that all the builds of this guard share."""
        names = sorted(self._by_channel)
        path = self._job.shared / f"calibration-{digest([str(self._job.model), what, *names])[:16]}.npz"
        # Calibrating can take far more memory than the model, so of parallel builds one does it and the others wait.
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                found = measure()
                by_index = {str(index): found[name] for index, name in enumerate(names) if name in found}
                with files.atomic(path) as file:
                    np.savez(file, **by_index)  # type: ignore[arg-type]
        with np.load(path) as kept:
            return {names[int(index)]: kept[index] for index in kept}

    def _tensors(self, step: int = 1) -> Iterator[tuple[str, Array]]:
        """Run the source model on each sample of `data`, and yield the name and the values of each wanted tensor."""
        import onnxruntime

        model = self._source()
        outputs = _expose(model.graph, self._by_channel, edit.Names(model.graph), itertools.count())
        if not outputs:
            return
        model.graph.output.extend(map(_float_value, outputs))
        types = {value.name: value.type.tensor_type.elem_type for value in model.graph.input}
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        options.enable_cpu_mem_arena = False
        with (
            TemporaryDirectory(dir=self._job.folder, ignore_cleanup_errors=True) as folder,
            Archive(self._job.samples[0]) as data,
        ):
            path = Path(folder, "calibration.onnx")
            onnx_files.save(model, path)
            del model  # The session holds its own copy of the weights.
            try:
                custom_operators.register(options, self._job.plugins)
                session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
            except Exception as error:  # Its errors have no common class.
                raise CannotCalibrate(reason(error).rpartition("failed:")[2]) from None
            for key in list(data.entries)[::step]:
                feed = {
                    name: array.astype(helper.tensor_dtype_to_np_dtype(types[name]), copy=False)
                    for name, array in data[key].items()
                    if name in types
                }
                results = session.run(list(outputs), feed)
                for name, values in zip(outputs.values(), results, strict=True):
                    if values.size:
                        yield name, values


def least_divergent(counts: Array) -> int:
    """How many bins to keep, so that the histogram loses the least information when it is merged into int8's levels."""
    counts = np.concatenate([counts[1:2], counts[1:]])  # Zeros stay exact, however many there are.
    if not counts.any():
        return len(counts)

    def divergence(kept: int) -> float:
        clipped = counts[:kept].copy()
        clipped[-1] += counts[kept:].sum()
        used = clipped > 0
        level_of_bin = np.arange(kept) * _LEVELS // kept
        # A level's count is spread evenly over those of its bins that are in use.
        per_bin = np.bincount(level_of_bin, counts[:kept]) / np.maximum(np.bincount(level_of_bin, used), 1)
        merged = per_bin[level_of_bin][used]
        true = clipped[used] / counts.sum()
        rounded = np.maximum(merged / counts.sum(), 1e-12)
        return float(np.sum(true * np.log(true / rounded)))

    return min(range(len(counts), _LEVELS - 1, -16), key=divergence)


def _percentile(counts: Array) -> int:
    """How many bins to keep, so that they hold `_PERCENTILE` percent of the values."""
    return int(np.searchsorted(np.cumsum(counts), counts.sum() * _PERCENTILE / 100)) + 1


def _expose(graph: onnx.GraphProto, wanted: Collection[str], names: edit.Names, ids: Iterator[int]) -> dict[str, str]:
    """Copy the wanted tensors to new fp32 values, which can be outputs of this graph. Return each copy's source."""
    exposed = {}
    for node in graph.node:
        if node.op_type == "If":
            exposed.update(_expose_branches(node, wanted, names, ids))
    for source in sorted(edit.names_defined(graph).intersection(wanted)):
        copy = names.new(f"exposed {next(ids)}")
        graph.node.append(helper.make_node("Cast", [source], [copy], to=onnx.TensorProto.FLOAT))
        exposed[copy] = source
    return exposed


def _expose_branches(
    node: onnx.NodeProto, wanted: Collection[str], names: edit.Names, ids: Iterator[int]
) -> dict[str, str]:
    """Give an If one more output for each wanted tensor in a branch. It is empty when the other branch is taken."""
    branches = list(onnx_files.subgraphs(node))
    copies_by_branch = [_expose(branch, wanted, names, ids) for branch in branches]
    exposed = {}
    for owner, copies in zip(branches, copies_by_branch, strict=True):
        for copy, source in copies.items():
            for branch in branches:
                result = copy
                if branch is not owner:
                    result = names.new(f"nothing {next(ids)}")
                    nothing = numpy_helper.from_array(np.zeros(0, np.float32))
                    branch.node.append(helper.make_node("Constant", [], [result], value=nothing))
                branch.output.append(_float_value(result))
            output = names.new(f"exposed {next(ids)}")
            node.output.append(output)
            exposed[output] = source
    return exposed


def _float_value(name: str) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)
