"""The `data=` and `holdout=` keywords, in each of their forms, as a stream of labelled samples."""

from __future__ import annotations

import itertools
import operator
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path

from pytest_gpt.core.advice import Placeholder
from pytest_gpt.core.identity import function_name
from pytest_gpt.core.problem import Problem, user_code
from pytest_gpt.data import folders, formats
from pytest_gpt.data.formats import UNNAMED, Values
from pytest_gpt.data.nesting import is_array
from pytest_gpt.data.paths import Paths
from pytest_gpt.data.rows import Rows

Found = tuple[str, Values]
"""The file that a sample came from, if any, and its values."""

MOST_SAMPLES = 1_000_000
# For an iterable that does not say how long it is. Only a limit can tell that it has no end.
MOST_STREAMED = 20_000
MOST_STREAMED_BYTES = 2 * 10**9


class SampleSource:
    """Yields the samples that the user declared. `what` is the keyword: "data" or "holdout"."""

    def __init__(self, what: str, declared: object, paths: Paths) -> None:
        self.what = what
        self._declared = declared
        self._paths = paths
        self._streamed = 0
        self._streamed_bytes = 0

    @property
    def name(self) -> str:
        """What messages and pins call these samples."""
        declared = self._declared
        if isinstance(declared, str | os.PathLike):
            return self._paths.shown(self._paths.resolve(os.fspath(declared)))
        if callable(declared):
            return f"{function_name(declared)}()"
        if isinstance(declared, Iterator):
            return f"the generator {getattr(declared, '__name__', type(declared).__name__)}"
        if isinstance(declared, Mapping):
            return "one sample"
        return f"a {type(declared).__name__}"

    @property
    def rows(self) -> Rows | None:
        """Set if the samples are to be made from a table, which `RowReader` does."""
        return self._given if isinstance(self._given, Rows) else None

    @cached_property
    def _given(self) -> object:
        """What was declared, or what that returns."""
        if callable(self._declared) and not isinstance(self._declared, Mapping):
            with user_code(f"{self.what}: {self.name}"):
                return self._declared()
        return self._declared

    def __iter__(self) -> Iterator[Found]:
        empty = True
        self._streamed = 0
        self._streamed_bytes = 0
        for found in self._expand(self._given):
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
        """Add the stored size of the latest sample, and refuse a stream that has grown past its limit."""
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
        elif isinstance(declared, Rows):
            raise Problem(f"{self.what}: Rows stands in a list", "Give one Rows by itself. Join several tables first.")
        elif hasattr(declared, "columns") and not is_array(declared):
            raise Problem(
                f"{self.what}: a {type(declared).__name__} is a table, not a list of samples",
                "Write Rows(table, encode), where encode makes a call's inputs from a dict of columns.",
            )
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
        """Refuse an `(x, y)`. If each were read as a sample, references or labels would be taken for inputs."""
        if isinstance(item, list | tuple) and len(item) > 1 and any(map(is_array, item)):
            raise Problem(
                f"{self.what}: {self.name} holds a {type(item).__name__} of {len(item)} values, such as an input and "
                "its reference, with nothing to say which is which",
                'Write each sample as a dict, as in {"x": input, "y": reference}, and several samples as one list.',
            )

    def _guarded(self, items: Iterable[object]) -> Iterator[object]:
        """Yield the items of a user's iterable. Those beyond its stated length count towards `MOST_STREAMED`."""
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
        """The value itself, or the array in the file that it names, as with trtexec's --loadInputs."""
        if isinstance(value, str | os.PathLike) and formats.holds_one_array(Path(value)):
            _, array = self._one_array(self._paths.resolve(os.fspath(value)))
            return array
        return value

    def _path(self, text: str) -> Iterator[Found]:
        """The samples of a file, a folder or a glob. A path that exists is no glob, whatever its name has in it."""
        path = self._paths.resolve(text)
        if folders.is_pattern(text) and not os.path.lexists(path):
            yield from self._glob(text)
        elif path.is_dir():
            yield from self._entry(path, folders.tree([path]))
        else:
            yield from self._entry(path, set())

    def _glob(self, pattern: str) -> Iterator[Found]:
        matches = _in_order(folders.matches(os.path.expanduser(pattern), self._paths.base))
        if not matches:
            raise Problem(
                f"{self.what}: there are no samples, since no file matches {pattern}",
                f"Correct the pattern. A relative one starts at {Placeholder.BASE_FOLDER}.",
            )
        # A pattern such as data/** matches a folder and also the files in it, which must not be read twice.
        matched_folders = {match for match in matches if match.is_dir()}
        matches = [match for match in matches if matched_folders.isdisjoint(match.parents)]
        tree = folders.tree(matched_folders.intersection(matches))
        entered = set(map(os.path.realpath, tree))
        wanted = [match for match in matches if match in tree or folders.is_wanted_file(match)]
        empty = True
        for parent, group in itertools.groupby(wanted, key=lambda match: match.parent):
            siblings = list(group)
            if os.path.realpath(parent) in entered:  # Its files are read through a link to it.
                siblings = [entry for entry in siblings if entry in tree]
            for found in self._entries(siblings, tree, listed=True):
                empty = False
                yield found
        if empty:
            files = [match for match in matches if match not in matched_folders]
            if files:  # Reading one tells the user what is wrong with it.
                yield from self._entry(files[0], tree)

    def _entry(self, path: Path, tree: set[Path]) -> Iterator[Found]:
        """The samples of one file, or of one folder. `tree` has all the folders to enter."""
        name = self._paths.shown(path)
        if path not in tree:
            for sample in formats.read(path, name, self.what):
                yield name, sample
            return
        wanted = (entry for entry in folders.entries(path) if entry in tree or folders.is_wanted_file(entry))
        yield from self._entries(_in_order(wanted), tree, listed=False)

    def _entries(self, entries: list[Path], tree: set[Path], listed: bool) -> Iterator[Found]:
        """The samples in some entries of one folder. `listed` says that a glob chose them."""
        arrays = [entry for entry in entries if entry not in tree and formats.holds_one_array(entry)]
        samples = folders.samples_in(arrays, listed, self.what)
        for sample in samples:
            values = {}
            for key, file in sample.items():
                stored_name, value = self._one_array(file)
                values[stored_name or key] = value
            origin = next(iter(sample.values()))
            if len(samples) == 1:  # The folder is the sample.
                origin = origin.parent
            yield self._paths.shown(origin), values
        taken = set(arrays) if samples else set()
        for entry in entries:
            if entry not in taken:
                yield from self._entry(entry, tree)

    def _one_array(self, path: Path) -> tuple[str, object]:
        """Read a file that holds one array, and return the array's name, if it has one there, and the array."""
        ((name, value),) = formats.read(path, self._paths.shown(path), self.what)[0].items()
        return name, value


def _in_order(paths: Iterable[Path]) -> list[Path]:
    """Sorted with numbers by value, so that 10 follows 9."""

    def pieces(path: Path) -> list[int | str]:
        return [int(piece) if piece.isdecimal() else piece for piece in re.split(r"(\d+)", str(path))]

    return sorted(paths, key=pieces)
