"""Ways to put one case to a kernel. Each derives its other calls from the case, so it can be shrunk and saved."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from pytest_gpt.core.problem import listing
from pytest_gpt.topk import devices
from pytest_gpt.topk.cases import hints
from pytest_gpt.topk.cases.build import generator
from pytest_gpt.topk.cases.inputs import Inputs
from pytest_gpt.topk.cases.suite import Suite
from pytest_gpt.topk.harness.kernel import Kernel, blamed
from pytest_gpt.topk.harness.launch import Launch
from pytest_gpt.topk.oracle import arrays
from pytest_gpt.topk.oracle.arrays import Array
from pytest_gpt.topk.oracle.rules import WrongAnswer

_CROWD_CELLS = 1 << 23


def run(probe: str, kernel: Kernel, inputs: Inputs, suite: Suite) -> Array:
    """The kernel's answer to the inputs, or WrongAnswer."""
    if probe == "alone" and inputs.rows > suite.max_rows:
        return _each_alone(kernel, inputs, suite)
    trial = _Trial(kernel, inputs, suite)
    PROBES[probe](trial)
    return trial.first


@contextmanager
def _step(words: str) -> Iterator[None]:
    try:
        yield
    except WrongAnswer as wrong:
        raise WrongAnswer(f"{words}: {wrong}", wrong.rule, wrong.row) from None


class _Trial:
    """A first answer, for later ones to be held against."""

    def __init__(self, kernel: Kernel, inputs: Inputs, suite: Suite) -> None:
        self.kernel, self.inputs, self.suite = kernel, inputs, suite
        self.first = self.launch(inputs).run()

    def launch(self, inputs: Inputs) -> Launch:
        return Launch(self.kernel, inputs, self.suite)

    def same(self, answer: Array, rows: Array = slice(None)) -> None:
        """`rows` says which rows of the case the answer is for."""
        compared = self.suite.compared
        before, after = self.first[rows], answer
        if compared is None or np.array_equal(before, after):
            return
        if compared == "values":
            before, after = self._chosen(before, rows), self._chosen(after, rows)
        if compared != "order":
            before, after = np.sort(before), np.sort(after)
        changed = np.flatnonzero((before != after).any(1))
        if len(changed):
            row = int(np.arange(self.inputs.rows)[rows][changed[0]])
            text = self._difference(before[changed[0]], after[changed[0]])
            raise WrongAnswer(f'row {row}: determinism "{compared}": {text}; both answers are valid', compared, row)

    def _chosen(self, answer: Array, rows: Array) -> Array:
        origin = self.inputs.windows()[0][rows, None] * self.suite.rules.relative
        bits = np.take_along_axis(self.inputs.bits[rows], np.where(answer < 0, 0, answer + origin), 1)
        return np.where(answer < 0, 0, bits)

    def _difference(self, before: Array, after: Array) -> str:
        slot = int((before != after).argmax())
        if self.suite.compared == "values":
            was, now = (arrays.show(bits[slot], self.inputs.form) for bits in (before, after))
            return f"the chosen scores had {was} and now have {now}"
        gone, come = np.setdiff1d(before, after), np.setdiff1d(after, before)
        if not len(gone):
            return f"slot {slot} held index {before[slot]} and now holds {after[slot]}"
        return f"index {listing(list(map(str, gone)), 4)} gave way to {listing(list(map(str, come)), 4)}"


def _each_alone(kernel: Kernel, inputs: Inputs, suite: Suite) -> Array:
    answers = []
    for row in range(inputs.rows):
        try:
            answers.append(Launch(kernel, inputs.take([row]), suite).run())
        except WrongAnswer as wrong:
            raise WrongAnswer(f"with row {row} alone: {wrong}", wrong.rule, row) from None
    return np.concatenate(answers)


def _alone(trial: _Trial) -> None:
    _each_alone(trial.kernel, trial.inputs, trial.suite)


def _repeat(trial: _Trial) -> None:
    between = trial.inputs.take(slice(-2, None)).other()
    for count in range(2, trial.suite.repeats + 1):
        with _step("on other scores, between two runs"):
            trial.launch(between).run()
        with _step(f"in run {count}"):
            trial.same(trial.launch(trial.inputs).run())


def _state(trial: _Trial) -> None:
    inputs, other = trial.inputs, trial.inputs.other()
    reused = trial.launch(other)
    with _step("on other scores of the same shape"):
        reused.run()
    with _step("after the buffers were refilled in place"):
        reused.refill(trial.launch(inputs))
        trial.same(reused.run())
    widths = trial.suite.widths(inputs.k, inputs.form.name)
    narrow = widths[widths.index(inputs.width) // 3]
    with _step("on a smaller batch after a larger one"):
        smaller = other.take(slice(inputs.rows // 2, None))
        trial.launch(smaller.without_columns(np.arange(narrow, inputs.width), trial.suite.rules.relative)).run()
    with _step("on the first scores again"):
        trial.same(trial.launch(inputs).run())


def _dirty_out(trial: _Trial) -> None:
    fills = {"zeros": 0, "-1": -1, "the last answer": trial.first, "other indices": np.arange(trial.inputs.k)[::-1]}
    for words, fill in fills.items():
        with _step(f"with {words} in out"):
            trial.same(Launch(trial.kernel, trial.inputs, trial.suite, fill).run())
    if "out" not in trial.kernel.requires:
        with _step("without out"):
            trial.same(Launch(trial.kernel, trial.inputs, trial.suite, None).run())


def _batch(trial: _Trial) -> None:
    inputs, most = trial.inputs, trial.suite.max_rows
    every = np.arange(inputs.rows)
    batches = {f"with row {row} alone": every[row : row + 1] for row in every[:12]}
    batches["with the rows in reverse order"] = every[::-1]
    batches["with the rows moved down by one"] = np.roll(every, 1)
    batches["with the first row repeated"] = np.zeros(min(5, most), int)
    for count in (33, min(most, max(_CROWD_CELLS // inputs.width, 261))):
        batches[f"in a batch of {min(count, most)}"] = np.resize(every[::-1], min(count, most))
    for words, rows in batches.items():
        with _step(words):
            trial.same(trial.launch(inputs.take(rows)).run(), rows)
    if inputs.rows > 1:
        with _step("among other rows"):
            strangers = inputs.other()
            for name, array in strangers.arrays().items():
                if name != "hint":
                    array[::2] = getattr(inputs, name)[::2]
            trial.same(trial.launch(strangers).run()[::2], every[::2])


def _any_hint(trial: _Trial) -> None:
    inputs, rng = trial.inputs, generator(trial.suite.seed, "any_hint")
    given = {f'the "{kind}" hint': hints.hints(kind, inputs, trial.suite.rules, rng) for kind in hints.KINDS}
    for words, hint in {**given, "its own answer as the hint": trial.first, "no hint": None}.items():
        with _step(f"with {words}"):
            trial.same(trial.launch(replace(inputs, hint=hint)).run())


def _graph(trial: _Trial) -> None:
    other = trial.inputs.other()
    captured = trial.launch(other)
    with _step('in the capture of a CUDA graph (skip="graph" leaves that out)'), blamed():
        graph, result = devices.capture(captured.call)
    for count, inputs in enumerate((trial.inputs, other, trial.inputs), 1):
        with _step(f"in replay {count} of a CUDA graph, after a refill"):
            captured.refill(trial.launch(inputs))
            with blamed():
                graph.replay()
            answer = captured.verdict(result)
            if inputs is trial.inputs:
                trial.same(answer)


def _occupy(stream: object) -> None:
    """Queue some tens of milliseconds of work for every multiprocessor."""
    torch = devices.torch()
    with torch.cuda.stream(stream):
        square = torch.zeros(4096, 4096, device="cuda", dtype=torch.float32)
        for _ in range(8):
            torch.mm(square, square)


def _stream(trial: _Trial) -> None:
    """The scores arrive late on a second stream, so a kernel that runs on any other reads the old ones."""
    cuda = devices.torch().cuda
    launch, late, stream = trial.launch(trial.inputs.other()), trial.launch(trial.inputs), cuda.Stream()
    cuda.synchronize()
    with _step("on a second stream"), cuda.stream(stream):
        launch.run()
        _occupy(stream)
        launch.refill(late)
        trial.same(launch.run())


def _busy(trial: _Trial) -> None:
    stream = devices.torch().cuda.Stream()
    for _ in range(trial.suite.repeats):
        launch = trial.launch(trial.inputs)
        with _step("on a busy GPU"):
            _occupy(stream)
            trial.same(launch.run())


PROBES: dict[str, Callable[[_Trial], None]] = {
    "once": lambda trial: None,
    "alone": _alone,
    "repeat": _repeat,
    "state": _state,
    "dirty_out": _dirty_out,
    "batch": _batch,
    "any_hint": _any_hint,
    "graph": _graph,
    "stream": _stream,
    "busy": _busy,
}
