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
from pytest_gpt.topk.harness import queueing
from pytest_gpt.topk.harness.kernel import Kernel
from pytest_gpt.topk.harness.launch import Launch
from pytest_gpt.topk.oracle import arrays
from pytest_gpt.topk.oracle.arrays import Array
from pytest_gpt.topk.oracle.rules import WrongAnswer

_CROWD_CELLS = 1 << 23


def run(probe: str, kernel: Kernel, inputs: Inputs, suite: Suite) -> Array:
    """What the kernel chose for the inputs, or WrongAnswer."""
    if probe == "once":
        return Launch(kernel, inputs, suite).run()
    if probe == "alone" and inputs.rows > suite.max_rows:
        return _each_alone(kernel, inputs, suite)
    trial = _Trial(kernel, inputs, suite)
    try:
        PROBES[probe](trial)
    except WrongAnswer as wrong:
        if wrong.changed and probe != "repeat" and (unprovoked := _changes_unprovoked(trial)):
            raise unprovoked from None
        wrong.probe = probe
        raise
    return trial.first


def _changes_unprovoked(trial: _Trial) -> WrongAnswer | None:
    """An answer that changes from run to run changes under every probe, and none of them is to blame."""
    try:
        _repeat(trial)
    except WrongAnswer as wrong:
        return wrong.reworded(str(wrong), probe="repeat")
    return None


@contextmanager
def _step(words: str) -> Iterator[None]:
    try:
        yield
    except WrongAnswer as wrong:
        raise wrong.reworded(f"{words}: {wrong}") from None


def _copy(chosen: Array) -> Array:
    """On the host, and safe from a kernel that reuses its output."""
    chosen = arrays.to_host(chosen)
    return chosen.astype(bool if chosen.dtype == bool else np.int32)


class _Trial:
    """A first answer, for later ones to be held against."""

    def __init__(self, kernel: Kernel, inputs: Inputs, suite: Suite) -> None:
        self.kernel, self.inputs, self.suite = kernel, inputs, suite
        self.first = _copy(self.launch(inputs).run())

    def launch(self, inputs: Inputs) -> Launch:
        return Launch(self.kernel, inputs, self.suite)

    def same(self, answer: Array, rows: Array = slice(None)) -> None:
        """`rows` says which rows of the case the answer is for."""
        compared = self.suite.compared
        if compared is None:
            return
        before, after, numbers = self.first[rows], arrays.to_host(answer), np.arange(self.inputs.rows)[rows]
        if compared != "order" and before.dtype != bool:
            before, after = np.sort(before), np.sort(after)
        for place in np.flatnonzero((before != after).any(1)):
            row, pair = int(numbers[place]), [before[place], after[place]]
            pair = [np.flatnonzero(one) if one.dtype == bool else one.astype(np.int64) for one in pair]
            bits = [self._chosen(indices, row) for indices in pair]
            changed = "set" if set(pair[0]) != set(pair[1]) else "order"
            changed = changed if np.array_equal(*bits) else "values"
            if compared != "values" or changed == "values":
                text = self._other_scores(*bits) if compared == "values" else _other_indices(*pair)
                message = f'row {row}: determinism "{compared}": {text}; both answers are valid'
                wrong = WrongAnswer(message, "determinism", row)
                wrong.changed = changed
                raise wrong

    def _chosen(self, indices: Array, row: int) -> Array:
        inputs, rules = self.inputs.take([row]), self.suite.rules
        origin = inputs.windows()[0][0] if rules.relative and rules.output != "mask" else 0
        return np.sort(inputs.bits[0, indices[indices >= 0] + origin])

    def _other_scores(self, before: Array, after: Array) -> str:
        if len(before) != len(after):
            return f"{len(before):,} scores were chosen and now {len(after):,} are"
        was, now = (arrays.show(bits[(before != after).argmax()], self.inputs.form) for bits in (before, after))
        return f"the chosen scores had {was} and now have {now}"


def _other_indices(before: Array, after: Array) -> str:
    gone, come = (listing(list(map(str, np.setdiff1d(*pair))), 4) for pair in ((before, after), (after, before)))
    if gone or come:
        return f"index {gone or 'none'} gave way to {come or 'none'}"
    slot = int((before != after).argmax())
    return f"slot {slot} held index {before[slot]} and now holds {after[slot]}"


def _each_alone(kernel: Kernel, inputs: Inputs, suite: Suite) -> Array:
    answers = []
    for row in range(inputs.rows):
        try:
            answers.append(_copy(Launch(kernel, inputs.take([row]), suite).run()))
        except WrongAnswer as wrong:
            raise wrong.reworded(f"with row {row} alone: {wrong}", row=row) from None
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
        smaller = smaller.without_columns(np.arange(narrow, inputs.width), trial.suite.rules.relative)
        trial.launch(smaller).run()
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
            own, strangers = inputs.dense(), inputs.other().dense()
            for name, array in strangers.arrays().items():
                if name != "hint":
                    array[::2] = getattr(own, name)[::2]
            trial.same(trial.launch(strangers).run()[::2], every[::2])


def _any_hint(trial: _Trial) -> None:
    inputs, rng = trial.inputs.dense(), generator(trial.suite.seed, "any_hint")
    given = {f'the "{kind}" hint': hints.hints(kind, inputs, trial.suite.rules, rng) for kind in hints.KINDS}
    given |= {"its own answer as the hint": trial.first} if trial.suite.rules.output == "indices" else {}
    for words, hint in {**given, "no hint": None}.items():
        with _step(f"with {words}"):
            trial.same(trial.launch(replace(inputs, hint=hint)).run())


def _graph(trial: _Trial) -> None:
    other = trial.inputs.other()
    captured = trial.launch(other)
    with _step('in the capture of a CUDA graph (skip="graph" leaves that out)'), trial.kernel.running():
        graph, result = devices.capture(captured.call)
    for count, inputs in enumerate((trial.inputs, other, trial.inputs), 1):
        with _step(f"in replay {count} of a CUDA graph, after a refill"):
            captured.refill(trial.launch(inputs))
            with trial.kernel.running():
                graph.replay()
            answer = captured.verdict(result)
            if inputs is trial.inputs:
                trial.same(answer)


def _stream(trial: _Trial) -> None:
    """The scores arrive late on a second stream, so a kernel that runs on any other reads the old ones."""
    cuda = devices.torch().cuda
    launch, late, stream = trial.launch(trial.inputs.other()), trial.launch(trial.inputs), cuda.Stream()
    cuda.synchronize()
    with _step("on a second stream"), cuda.stream(stream):
        launch.run()
        devices.occupy(stream)
        launch.refill(late)
        trial.same(launch.run())


def _busy(trial: _Trial) -> None:
    stream = devices.torch().cuda.Stream()
    for _ in range(trial.suite.repeats):
        launch = trial.launch(trial.inputs)
        with _step("on a busy GPU"):
            devices.occupy(stream)
            trial.same(launch.run())


PROBES: dict[str, Callable[[_Trial], None]] = {
    "alone": _alone,
    "repeat": _repeat,
    "state": _state,
    "dirty_out": _dirty_out,
    "batch": _batch,
    "any_hint": _any_hint,
    "graph": _graph,
    "stream": _stream,
    "busy": _busy,
    "queued": lambda trial: queueing.run(trial.kernel, trial.inputs, trial.suite),
}
