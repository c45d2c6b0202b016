"""The `data=` and `holdout=` keywords, in each of their forms, as a stream of labelled samples."""

from __future__ import annotations

import itertools
import operator
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from pytest_gpt.core.advice import Term
from pytest_gpt.core.identity import function_name
from pytest_gpt.core.problem import Problem, user_code
from pytest_gpt.data import folders, formats
from pytest_gpt.data.formats import UNNAMED, Values
from pytest_gpt.data.nesting import is_array
from pytest_gpt.data.paths import Paths

Found = tuple[str, Values]
"""The file that a sample came from, if any, and its values."""

MOST_SAMPLES = 1_000_000
MOST_STREAMED, MOST_STREAMED_BYTES = 20_000, 2 * 10**9
"""From an iterable that does not say how long it is. Only a limit can tell that it has no end."""


class SampleSource:
    def __init__(self, what: str, declared: object, paths: Paths) -> None:
        self.what = what
        self._declared = declared
        self._paths = paths
        self._streamed = self._streamed_bytes = 0

    @property
    def name(self) -> str:
        declared = self._declared
        if isinstance(declared, str | os.PathLike):
            return self._paths.shown(self._paths.resolve(os.fspath(declared)))
        if callable(declared):
            return f"{function_name(declared)}()"
        if isinstance(declared, Iterator):
            return f"the generator {getattr(declared, '__name__', type(declared).__name__)}"
        return "one sample" if isinstance(declared, Mapping) else f"a {type(declared).__name__}"

    def __iter__(self) -> Iterator[Found]:
        empty = True
        self._streamed = self._streamed_bytes = 0
        for found in self._expand(self._declared):
            empty = False
            yield found
        if empty:
            advice = "Give at least one sample."
            if isinstance(self._declared, Iterator):
                advice = (
                    "A generator can be read once, and another test may have used it up. Give its function instead."
                )
            raise Problem(f"{self.what}: there are no samples in {self.name}", advice)

    def count_bytes(self, size: int) -> None:
        """Of the latest sample, as it is stored."""
        if self._streamed:
            self._streamed_bytes += size
        if self._streamed_bytes > MOST_STREAMED_BYTES:
            raise self._endless(f"{MOST_STREAMED_BYTES / 1e9:g} GB")

    def too_many(self) -> Problem:
        return Problem(f"{self.what}: {self.name} is over the limit of {MOST_SAMPLES:,} samples", "Give fewer.")

    def _endless(self, limit: str) -> Problem:
        return Problem(
            f"{self.what}: {self.name} has not ended after {limit}, the limit where len() does not give the length",
            "Take a part of it, as in itertools.islice(samples, 500).",
            "If it does end, give it as files, as a list, or as an object with __len__.",
        )

    def _expand(self, declared: object) -> Iterator[Found]:
        if isinstance(declared, str | os.PathLike):
            yield from self._path(os.fspath(declared))
        elif isinstance(declared, Mapping):
            yield "", {str(name): self._value(value) for name, value in declared.items()}
        elif is_array(declared):
            yield "", {UNNAMED: declared}
        elif callable(declared):
            with user_code(f"{self.what}: {function_name(declared)}()"):
                result = declared()
            yield from self._expand(result)
        elif isinstance(declared, Iterable) and not isinstance(declared, bytes):
            if isinstance(declared, tuple) and len(declared) == 2:
                self._refuse_pair(declared)
            for item in self._guarded(declared):
                self._refuse_pair(item)
                yield from self._expand(item)
        else:
            raise Problem(
                f"{self.what}: {repr(declared)[:60]} is not a sample",
                "A sample is a dict from input name to array. Give one, several, or a file, glob or folder of them.",
            )

    def _refuse_pair(self, item: object) -> None:
        """Read as samples of their own, the references or labels in `(x, y)` would be taken for inputs."""
        if isinstance(item, list | tuple) and len(item) > 1 and any(map(is_array, item)):
            raise Problem(
                f"{self.what}: {self.name} holds a {type(item).__name__} of {len(item)} values, such as an input and "
                "its reference, with nothing to say which is which",
                'Write each sample as a dict, as in {"x": input, "y": reference}, and several samples as one list.',
            )

    def _guarded(self, items: Iterable[object]) -> Iterator[object]:
        """What comes after the length that `items` state counts as a stream."""
        try:
            stated = operator.length_hint(items)
        except Exception:  # Data sets have several ways of saying that they do not know.
            stated = 0
        if stated > MOST_SAMPLES:
            raise self.too_many()
        with user_code(f"{self.what}: {self.name}"):
            for count, item in enumerate(items, 1):
                if count > stated:
                    self._streamed += 1
                if self._streamed > MOST_STREAMED:
                    raise self._endless(f"{MOST_STREAMED:,} samples")
                yield item

    def _value(self, value: object) -> object:
        """A value can name its file, as in trtexec's --loadInputs."""
        if isinstance(value, str | os.PathLike) and formats.holds_one_array(Path(value)):
            return self._one_array(self._paths.resolve(os.fspath(value)))[1]
        return value

    def _path(self, text: str) -> Iterator[Found]:
        path = self._paths.resolve(text)
        if os.path.lexists(path) or not folders.is_pattern(text):
            yield from self._entry(path, folders.tree([path]) if path.is_dir() else set())
            return
        paths = _in_order(folders.matches(os.path.expanduser(text), self._paths.base))
        if not paths:
            raise Problem(
                f"{self.what}: there are no samples, since no file matches {text}",
                f"Correct the pattern. A relative one starts at {Term.BASE_FOLDER}.",
            )
        # A pattern such as data/** matches a folder and also the files in it.
        whole = {match for match in paths if match.is_dir()}
        paths = [match for match in paths if whole.isdisjoint(match.parents)]
        tree = folders.tree(whole.intersection(paths))
        wanted = [match for match in paths if match in tree or folders.is_wanted_file(match)]
        empty = True
        entered = set(map(os.path.realpath, tree))
        for parent, siblings in itertools.groupby(wanted, key=lambda match: match.parent):
            again = os.path.realpath(parent) in entered  # Its files are read through a link to it.
            for found in self._entries([e for e in siblings if e in tree or not again], tree, listed=True):
                empty = False
                yield found
        if empty and (unknown := [match for match in paths if match not in whole]):
            yield from self._entry(unknown[0], tree)  # For its message.

    def _entry(self, path: Path, tree: set[Path]) -> Iterator[Found]:
        """`tree` has the folders to enter."""
        name = self._paths.shown(path)
        if path not in tree:
            yield from ((name, sample) for sample in formats.read(path, name, self.what))
            return
        wanted = (entry for entry in folders.entries(path) if entry in tree or folders.is_wanted_file(entry))
        yield from self._entries(_in_order(wanted), tree, listed=False)

    def _entries(self, entries: list[Path], tree: set[Path], listed: bool) -> Iterator[Found]:
        """Some entries of one folder. `listed` says that a glob chose them."""
        arrays = [entry for entry in entries if entry not in tree and formats.holds_one_array(entry)]
        samples = folders.samples_in(arrays, listed, self.what)
        for sample in samples:
            values = {}
            for key, file in sample.items():
                stored, value = self._one_array(file)
                values[stored or key] = value
            first = next(iter(sample.values()))
            yield self._paths.shown(first.parent if len(samples) == 1 else first), values
        taken = set(arrays) if samples else set()
        for entry in entries:
            if entry not in taken:
                yield from self._entry(entry, tree)

    def _one_array(self, path: Path) -> tuple[str, object]:
        ((name, value),) = formats.read(path, self._paths.shown(path), self.what)[0].items()
        return name, value


def _in_order(paths: Iterable[Path]) -> list[Path]:
    """Sorted with numbers by value, so that 10 follows 9."""
    return sorted(paths, key=lambda path: [int(s) if s.isdecimal() else s for s in re.split(r"(\d+)", str(path))])
