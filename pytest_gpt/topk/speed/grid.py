"""`compare_kernels`: two kernels checked, then timed in pairs, over a grid."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, product
from typing import Any

import numpy as np

from pytest_gpt.core import timing
from pytest_gpt.topk import devices
from pytest_gpt.topk.cases import hints
from pytest_gpt.topk.cases.build import generator
from pytest_gpt.topk.cases.families import FLOATS_ONLY, VALUES
from pytest_gpt.topk.cases.inputs import Inputs
from pytest_gpt.topk.cases.suite import choices
from pytest_gpt.topk.harness.kernel import Kernel, blamed, unpack
from pytest_gpt.topk.harness.launch import index_arguments
from pytest_gpt.topk.oracle import arrays
from pytest_gpt.topk.oracle.arrays import Array
from pytest_gpt.topk.oracle.assertion import judge
from pytest_gpt.topk.oracle.pages import PageTable
from pytest_gpt.topk.oracle.rules import Rules, WrongAnswer, one_of, several, whole, wholes
from pytest_gpt.topk.speed import recording, workloads
from pytest_gpt.topk.speed.comparison import SLOWER, Cell, Comparison
from pytest_gpt.topk.speed.stopwatch import Stopwatch

_CONFIRMING = 3
"""A cell that would fail a limit by itself is timed for this many times more pairs."""


def compare_kernels(
    candidate: Callable[..., Any],
    baseline: Callable[..., Any],
    *,
    k: int | Sequence[int],
    widths: int | Sequence[int] = (4096, 16_384, 65_536),
    batches: int | Sequence[int] = (1, 16, 128),
    families: str | Sequence[str] = ("normal", "tails", "few_values"),
    lengths: str | Sequence[str] = workloads.MIXES,
    captured: Any = (),
    hint: str = "stale",
    dtype: Any = "float32",
    index_dtype: Any = "int32",
    device: Any = None,
    cuda_graph: bool = False,
    pairs: int = 10,
    seed: int = 0,
    largest: bool = True,
    ties: str = "any",
    sorted: bool | str = False,
    nan: str = "largest",
    zeros: str = "equal",
    masked: float | None = None,
    output: str = "indices",
    on_wrong: str = "fail",
    min_geomean: float | None = None,
    min_floor: float | None = None,
    min_win_rate: float | None = None,
    max_slower: int | None = None,
) -> Comparison:
    """Time two top-k kernels on a cold cache, over family x mix of lengths x width x batch x k.

    Both are checked in every cell before it is timed. A ratio above 1 means that the candidate is faster. A wrong
    answer, or a figure on the wrong side of a `min_` or `max_` limit, is an AssertionError. Print the result.
    With `on_wrong="mark"`, a cell in which the baseline is wrong is timed all the same, and marked.
    """
    __tracebackhide__ = True
    kernels = {"candidate": Kernel(candidate, "candidate"), "baseline": Kernel(baseline, "baseline")}
    rules, device = Rules(False, largest, ties, sorted, nan, zeros, masked, output), devices.named(device)
    one_of("on_wrong", on_wrong, ("fail", "mark"))
    for kernel in kernels.values():
        kernel.check_output(output)
    ks, batches, seed = wholes("k", k, 1), wholes("batches", batches, 1), whole("seed", seed, 0)
    pairs, mixes = whole("pairs", pairs, 2), choices("lengths", lengths, workloads.MIXES)
    form, index_dtype = arrays.format_of(dtype, "dtype"), arrays.dtype_name(index_dtype)
    one_of("index_dtype", index_dtype, ("int32", "int64"))
    one_of("hint", hint, hints.KINDS)
    one_of("cuda_graph", cuda_graph, (False, True) if devices.is_cuda(device) else (False,))
    limits = _limits(geomean=min_geomean, floor=min_floor, win_rate=min_win_rate)
    max_slower = None if max_slower is None else whole("max_slower", max_slower, 0)
    from_files = [workload for path in several(captured) for workload in workloads.captured(path, ks, rules)]
    unfit = (() if form.floating else FLOATS_ONLY) + (("nans",) if nan == "forbid" else ())
    fit = tuple(name for name in VALUES if name not in unfit)
    names = () if from_files and not several(families) else choices("families", families, fit)
    shapes = _shapes(wholes("widths", widths, 1), ks) if names else []
    made = (workloads.synthetic(name, *shape, mixes, form, rules, seed) for name, shape in product(names, shapes))
    suspect_below = max(min_floor or 0, 0 if max_slower is None else SLOWER)

    with devices.using(device):
        stopwatch, cells = Stopwatch(device), []
        for workload in chain(chain.from_iterable(made), from_files):
            inputs = workload.inputs
            if inputs.hint is None and any("hint" in kernel.takes for kernel in kernels.values()):
                inputs = replace(inputs, hint=hints.hints(hint, inputs, rules, generator(seed, "hint")))
            for batch in batches:
                where = f"{workload.family}, {workload.mix}, {batch} x {inputs.width}, k={inputs.k}"
                batched = _Batch(inputs, batch, where, device, index_dtype, rules, on_wrong)
                calls = [batched.checked_call(role, kernel, cuda_graph) for role, kernel in kernels.items()]
                figures = _timed(stopwatch, calls, pairs, suspect_below)
                cells.append(
                    Cell(workload.family, workload.mix, inputs.width, batch, inputs.k, *figures, batched.wrong)
                )
        launched = ", as CUDA graphs" if cuda_graph else ""
        method = f"{pairs} cold-cache pairs each, on {devices.describe(device)}{launched}"
    comparison = Comparison(cells, method)
    missed = _missed(comparison, limits, max_slower)
    limited = bool(limits) or max_slower is not None
    recording.note(recording.Grid(_name(candidate), _name(baseline), method, cells, limited, missed))
    if missed:
        raise AssertionError(f"the candidate is too slow: {'; '.join(missed)}\n\n{comparison}")
    return comparison


def _shapes(widths: Sequence[int], ks: Sequence[int]) -> list[tuple[int, int]]:
    if max(ks) > max(widths) or min(widths) < min(ks):
        raise ValueError(f"Every k needs a width that holds it, and every width a k: k={ks}, widths={widths}.")
    return [(width, k) for width, k in product(widths, ks) if k <= width]


def _limits(**given: Any) -> dict[str, float]:
    limits = {name: limit for name, limit in given.items() if limit is not None}
    for name, limit in limits.items():
        most = 1 if name == "win_rate" else math.inf
        if isinstance(limit, bool) or not isinstance(limit, int | float) or not 0 < limit <= most:
            raise ValueError(f"min_{name} takes a number above 0{', up to 1' if most == 1 else ''}, not {limit!r}.")
    return limits


def _timed(
    stopwatch: Stopwatch, calls: list[Callable[[], Any]], pairs: int, suspect_below: float
) -> tuple[float, float, float, float, float]:
    """The ratio, the two times, and the ratio's interval."""
    times = stopwatch.pairs(calls[0], calls[1], pairs)
    if np.median(times[:, 1] / times[:, 0]) < suspect_below:
        times = np.concatenate([times, stopwatch.pairs(calls[0], calls[1], _CONFIRMING * pairs)])
    low, high = timing.bounds(timing.log_ratios(times[:, 1].tolist(), times[:, 0].tolist(), 1))
    ours, theirs = np.median(times, axis=0).tolist()
    ratio = float(np.median(times[:, 1] / times[:, 0]))
    return ratio, ours, theirs, min(math.exp(low), ratio), max(math.exp(high), ratio)


def _name(kernel: Callable[..., Any]) -> str:
    return str(getattr(kernel, "__name__", type(kernel).__name__))


def _missed(comparison: Comparison, limits: dict[str, float], max_slower: int | None) -> list[str]:
    missed = [
        f"{name} {getattr(comparison, name):.3f}, limit {limit:g}"
        for name, limit in limits.items()
        if getattr(comparison, name) < limit
    ]
    if max_slower is not None and comparison.slower > max_slower:
        missed.append(f"{comparison.slower} cells over 10% slower, limit {max_slower}")
    return missed


class _Batch:
    """One cell's inputs, on the device. Both kernels read the same scores."""

    def __init__(
        self, inputs: Inputs, rows: int, where: str, device: str | None, index_dtype: str, rules: Rules, on_wrong: str
    ) -> None:
        self._inputs, self._where, self._device = inputs, where, device
        self._index_dtype, self._rules, self._on_wrong = index_dtype, rules, on_wrong
        self.wrong: str | None = None
        """How the baseline was wrong."""
        self._rows = np.arange(rows) % inputs.rows
        self._bits = self._repeated(inputs.bits)
        self._scores = arrays.view(self._bits, inputs.form.name)

    def checked_call(self, role: str, kernel: Kernel, as_graph: bool) -> Callable[[], Any]:
        __tracebackhide__ = True
        inputs = self._inputs
        given = index_arguments(kernel, inputs, self._index_dtype, None if self._rules.output == "mask" else -2)
        arguments = {name: self._repeated(array) for name, array in given.items()}

        def call() -> Any:
            return kernel.function(self._scores, inputs.k, **arguments)

        with self._named(role), blamed():
            graph, result = devices.capture(call) if as_graph else (None, call())
            if graph:
                graph.replay()
            devices.wait(self._device)
        with self._named(role):
            for name, array in {"scores": self._bits, **arguments}.items():
                if name != "out" and (array != self._repeated(given.get(name, inputs.bits))).any():
                    raise WrongAnswer(f"mutation: the kernel wrote to {name}")
            values, indices = unpack(result, arguments.get("out"))
            pages = PageTable(given["page_table"], 1, self._rows) if "page_table" in given else None
            try:
                judge(self._scores, indices, inputs.k, values, arguments.get("lengths"), None, self._rules, pages=pages)
            except WrongAnswer as wrong:
                if role != "baseline" or self._on_wrong != "mark" or wrong.row is None:  # No row: it is no answer.
                    raise
                self.wrong = str(wrong)

        def timed() -> Any:
            try:
                return graph.replay() if graph else call()
            except Exception:
                with self._named(role), blamed():
                    raise

        return timed

    def _repeated(self, array: Array) -> Array:
        return arrays.to_device(array, self._device)[arrays.to_device(self._rows, self._device)]

    @contextmanager
    def _named(self, role: str) -> Iterator[None]:
        __tracebackhide__ = True
        try:
            yield
        except WrongAnswer as wrong:
            raise AssertionError(f"the {role} is wrong at {self._where}: {wrong}") from None
