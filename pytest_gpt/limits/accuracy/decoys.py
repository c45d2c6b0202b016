"""Outputs that are plainly broken. A tolerance that passes one is blind to that kind of fault."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pytest_gpt.core.arrays import Array, Arrays
from pytest_gpt.core.problem import Problem, listing
from pytest_gpt.limits.accuracy import judging
from pytest_gpt.limits.accuracy.findings import AccuracySummary
from pytest_gpt.limits.accuracy.rules import Rule

Samples = Callable[[], Iterable[tuple[Arrays, Arrays]]]
"""Gives each sample's inputs and references."""

_HUGE, _DWARFED = 30, 150
"""Huge elements are within the first factor of the largest, and the second above the others."""
_ROWS_TO_SHOW_A_CONSTANT = 4
_NEIGHBOURS = 8
_NEIGHBOUR_BYTES = 32 << 20
_BY_ELEMENT = 'add Tolerance("l0", ..., atol=...) with an atol below the differences that matter'


@dataclass(frozen=True)
class _Output:
    """One output of one sample, as float64 or the like."""

    array: Array
    rows: int | None
    """The inputs' first axis."""
    others: list[Array]
    """The same output of other samples, cut or repeated to this shape."""

    @property
    def is_batch(self) -> bool:
        return self.array.ndim > 0 and len(self.array) == self.rows and self.rows > 1

    @property
    def peers(self) -> Array:
        """Its rows; or if it is a single row, it and the other samples'."""
        return self.array if self.is_batch else np.stack([self.array, *self.others])


def _huge_or_constant_only(output: _Output) -> Array | None:
    array, peers = output.array, output.peers
    size = np.abs(np.nan_to_num(array, posinf=0, neginf=0))
    kept = np.isinf(array)
    if len(peers) >= _ROWS_TO_SHOW_A_CONSTANT:
        kept = kept | (peers == peers[0]).all(axis=0)
    huge = size >= size.max() / _HUGE
    rest = size[~huge & (size > 0)]
    # Up to 1 they may be probabilities, whose small ones do not matter.
    if size.max() > 1 and rest.size > array.size / 20 and np.median(rest) < np.median(size[huge] / _DWARFED):
        kept = kept | huge
    return np.where(kept, array, 0) if size[kept].any() else None


def _shuffled(output: _Output) -> Array | None:
    return np.roll(output.array, 1, axis=0) if output.is_batch else next(iter(output.others), None)


def _mean_row(output: _Output) -> Array | None:
    with np.errstate(all="ignore"):
        mean = np.broadcast_to(output.peers.mean(axis=0, dtype=np.float64), output.array.shape)
    return np.where(np.isfinite(mean) & np.isfinite(output.array), mean, output.array)


def _shifted(output: _Output) -> Array | None:
    """Only where a row has one score. Among a row's several, a shift may change no decision."""
    peers = output.peers
    if output.array.size != (output.rows or 1) or not np.isfinite(peers).all():
        return None
    return np.asarray(output.array + np.ptp(peers))


_DECOYS: list[tuple[Callable[[_Output], Array | None], str, str]] = [
    (_huge_or_constant_only, "with all but its huge or constant elements zeroed", _BY_ELEMENT),
    (_shuffled, "with its rows or samples mixed up", f"lower the threshold, use more varied samples, or {_BY_ELEMENT}"),
    (_mean_row, "with the mean row in place of every row", f"lower the threshold, or {_BY_ELEMENT}"),
    (_shifted, "with every score shifted past all the others", "add lInf, or judge the decisions through on="),
]


def warnings(rules: Sequence[Rule], samples: Samples, known_blind: Sequence[str] = ()) -> Iterator[str]:
    """For each output, the first decoy that passes on every sample. With `on=`, all outputs are broken at once."""
    neighbours = _neighbours(samples)
    floats = [name for name, array in neighbours[0].items() if "float" in array.dtype.name and name not in known_blind]
    direct = [name for name in floats if any(name in rule.outputs and not rule.tolerance.on for rule in rules)]
    for names in [*([name] for name in direct), [name for name in floats if name not in direct]]:
        judging = [rule for rule in rules if rule.tolerance.on or set(names) & set(rule.outputs)]
        ranking_only = all(rule.tolerance.metric == "overlap" for rule in judging)
        for make, what, advice in _DECOYS if names and judging else ():
            if not (make is _shifted and ranking_only) and _passes(make, names, judging, samples, neighbours):
                limits = " and ".join(str(rule.spec()) for rule in judging)
                yield f"blind tolerance: {listing(names)} {what} would pass {limits}; {advice}"
                break


def usual_difference(name: str, samples: Samples) -> float:
    """How far an output's element usually is from its like in other rows. Huge and constant ones do not count."""
    neighbours, gaps = _neighbours(samples), []
    for index, (inputs, references) in enumerate(itertools.islice(samples(), len(neighbours))):
        output = _output(name, index, inputs, references, neighbours)
        huge = _huge_or_constant_only(output) if output.array.size else None
        usual = np.isfinite(output.array) & (True if huge is None else huge == 0)
        middle = np.median(output.peers, axis=0) if len(output.peers) > 1 else 0
        with np.errstate(invalid="ignore"):
            gaps.append(np.abs(output.array - middle)[usual].reshape(-1))
    found = np.concatenate(gaps)
    found = found[np.isfinite(found) & (found > 0)]
    return float(np.median(found)) if found.size else 0.0


def _neighbours(samples: Samples) -> list[Arrays]:
    """The first few samples' references."""
    found: list[Arrays] = []
    for _, references in itertools.islice(samples(), _NEIGHBOURS):
        found.append(references)
        if sum(array.nbytes for one in found for array in one.values()) > _NEIGHBOUR_BYTES:
            break
    return found


def _output(name: str, index: int, inputs: Arrays, references: Arrays, neighbours: list[Arrays]) -> _Output:
    array = references[name]
    kind = np.float64 if array.dtype == np.float64 else np.float32
    rows = next((len(given) for given in inputs.values() if getattr(given, "ndim", 0)), None)
    output = _Output(array.astype(kind, copy=False), rows, [])
    if output.is_batch:
        return output
    others = [one[name] for at, one in enumerate(neighbours) if at != index and one[name].ndim == array.ndim]
    others = [other for other in others if other.size][: max(1, _NEIGHBOUR_BYTES // max(1, array.nbytes))]
    return replace(output, others=[_resized(other, array.shape).astype(kind, copy=False) for other in others])


def _resized(array: Array, shape: tuple[int, ...]) -> Array:
    for axis, size in enumerate(shape):
        if array.shape[axis] != size:
            array = array.take(np.arange(size), axis, mode="wrap")
    return array


def _passes(
    make: Callable[[_Output], Array | None],
    names: Sequence[str],
    rules: Sequence[Rule],
    samples: Samples,
    neighbours: list[Arrays],
) -> bool:
    """On every sample for which the decoy differs from the reference, which most must."""
    summary = AccuracySummary()
    for index, (inputs, references) in enumerate(samples()):
        broken = {}
        for name in filter(lambda name: references[name].size, names):
            decoy = make(_output(name, index, inputs, references, neighbours))
            if decoy is not None and not np.allclose(decoy, references[name].astype(decoy.dtype), rtol=1e-5, atol=0):
                broken[name] = decoy.astype(references[name].dtype)
        if broken:
            try:
                summary.add("", judging.judge(rules, {**references, **broken}, references, inputs))
            except Problem:  # A user's function that cannot digest it does not pass it.
                return False
            if summary.failed:
                return False
        elif index >= _NEIGHBOURS and summary.seen < index / 2:
            return False
    return summary.passed and summary.seen > index / 2
