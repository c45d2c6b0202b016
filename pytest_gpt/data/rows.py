"""`Rows`: a table as `data=` or `holdout=`. A row is known by the cells that `encode` reads."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from pytest_gpt.core.arrays import Array
from pytest_gpt.core.identity import function_name
from pytest_gpt.core.problem import Problem, counted, listing, nearest, user_code
from pytest_gpt.core.rows_in_call import RowsInCall
from pytest_gpt.data import tables
from pytest_gpt.data.formats import UNNAMED, Values
from pytest_gpt.data.nesting import is_array
from pytest_gpt.data.row_calls import RowCalls
from pytest_gpt.data.tables import Columns

MOST_ROWS = 2_000_000
_ROWS_AT_ONCE = 1024


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Rows:
    """A table for `data=` or `holdout=`. Each row is run once, and judged by itself.

    Args:
        table: A list of dicts, a pandas or Polars frame, an Arrow table or a Hugging Face data set.
        encode: A function from a dict of columns, each a list, to one call's inputs.
        batch: The numbers of rows in a call, which take turns. Give the least and the greatest that you serve.
    """

    table: object
    encode: Callable[[dict[str, list[Any]]], Any]
    batch: tuple[int, ...]

    def __init__(
        self, table: object, encode: Callable[[dict[str, list[Any]]], Any], batch: int | Iterable[int] = (1, 8)
    ) -> None:
        __tracebackhide__ = True
        if not callable(encode):
            raise TypeError(f"Rows: encode is a function from a dict of columns to a call's inputs, not {encode!r}.")
        sizes = list(batch) if isinstance(batch, Iterable) else [batch]
        if not sizes or any(isinstance(size, bool) or not isinstance(size, Integral) or size < 1 for size in sizes):
            raise ValueError(f"Rows: batch takes whole numbers above 0, as in batch=[1, 8], not {batch!r}.")
        vars(self).update(table=table, encode=encode, batch=tuple(dict.fromkeys(map(int, sizes))))


@dataclass(frozen=True)
class EncodedCall:
    rows: RowsInCall
    values: Values
    """The inputs, and the truths of the scores."""
    columns: Columns


class RowReader:
    """Checks a table in one pass, and keeps only two numbers for each row. Calls are encoded as they are asked for."""

    def __init__(self, rows: Rows, what: str, truths: Collection[str]) -> None:
        """`what` is the keyword: "data" or "holdout"."""
        self.name = f"Rows({function_name(rows.encode)})"
        self.warnings: list[str] = []
        self._declared = rows
        self._what = what
        self._noun = "holdout row" if what == "holdout" else "row"
        self._table = tables.table_of(rows.table, what)
        if self._table.length > MOST_ROWS:
            raise Problem(f"{what}: the table is over the limit of {MOST_ROWS:,} rows", "Give a part of it.")
        self._truths = truths
        self._read = self._columns_that_encode_reads()
        self.keys, self._numbers = self._distinct_rows()
        """Sorted, and the position of each in the table."""

    def deal(self, keys: Array, pinned: RowCalls | None) -> RowCalls:
        return RowCalls.dealt(keys, self._declared.batch, pinned)

    def encoded(self, dealt: RowCalls) -> Iterator[EncodedCall]:
        for rows, columns in self._calls(dealt):
            watched = _WatchedColumns(columns)
            try:
                inputs = self._encode(rows, watched)
            except Problem:
                for number in rows.numbers:  # One that fails by itself is the one to name.
                    alone = RowsInCall(self._noun, (number,), rows.size)
                    self._encode(alone, _WatchedColumns(self._take(alone.filled)))
                raise
            unknown = (watched.read & columns.keys()).difference(self._read)
            if unknown:
                raise Problem(
                    f'{self._what}: encode reads the column "{min(unknown)}" at {rows}, but not for every row',
                    "Read it in each call, since a row is known by the columns that are read.",
                )
            truths = {name: columns[name] for name in self._truths if name in columns}
            yield EncodedCall(rows, truths | inputs, columns)

    def without(self, data: RowReader) -> Array:
        """The keys of a holdout, less those of `data`, which would show nothing new."""
        is_shared = np.isin(self.keys, data.keys)
        if is_shared.all():
            raise Problem("holdout: every row is in data too", "Give other rows, or a share such as holdout=0.3.")
        if is_shared.any():
            first = f"{self._noun} {self._numbers[is_shared].min()}"
            self.warnings.append(f"{first} is in data too; {counted(int(is_shared.sum()), 'such row')} left out")
        return np.asarray(self.keys[~is_shared])

    def _calls(self, dealt: RowCalls) -> Iterator[tuple[RowsInCall, Columns]]:
        """A table gives many rows as fast as one, so those of several calls are taken together."""
        calls = (
            RowsInCall(self._noun, tuple(self._numbers[np.searchsorted(self.keys, keys)].tolist()), size)
            for keys, size in dealt.calls()
        )
        while several := list(itertools.islice(calls, max(1, _ROWS_AT_ONCE // max(self._declared.batch)))):
            columns = self._take(number for rows in several for number in rows.filled)
            start = 0
            for rows in several:
                yield rows, {name: cells[start : start + rows.size] for name, cells in columns.items()}
                start += rows.size

    def _take(self, numbers: Iterable[int]) -> Columns:
        with user_code(f"{self._what}: the table"):
            return {str(name): cells for name, cells in self._table.take(list(numbers)).items()}

    def _each_row(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Less those without any content, such as a spreadsheet leaves at the end of a file."""
        for start in range(0, self._table.length, _ROWS_AT_ONCE):
            columns = self._take(range(start, min(start + _ROWS_AT_ONCE, self._table.length)))
            for number, cells in enumerate(zip(*columns.values(), strict=True), start):
                if not all(map(tables.is_blank, cells)):
                    yield number, dict(zip(columns, cells, strict=True))

    def _columns_that_encode_reads(self) -> list[str]:
        first = next(self._each_row(), None)
        if first is None:
            raise Problem(f"{self._what}: the table has no rows", "Give at least one, and check how it was read.")
        number, row = first
        rows = RowsInCall(self._noun, (number,), self._declared.batch[0])
        watched = _WatchedColumns(self._take(rows.filled))
        try:
            inputs = self._encode(rows, watched)
        except Problem:
            self._require_cells(number, row, watched.read & row.keys())
            raise
        for truth in self._truths:
            if truth not in row and truth not in inputs:
                raise self._no_column(truth, list(row), "a score")
        return sorted(watched.read & row.keys() or row)

    def _distinct_rows(self) -> tuple[Array, Array]:
        keys, truths, numbers = (np.zeros(self._table.length, kind) for kind in (np.uint64, np.uint64, np.int64))
        count = 0
        for number, row in self._each_row():
            self._require_cells(number, row, self._read)
            keys[count] = self._key(number, row, self._read)
            if self._truths:
                truths[count] = self._key(number, row, sorted(row.keys() & self._truths))
            numbers[count] = number
            count += 1
        # Among repeats the truths choose which one stays, so that the order of the table makes no difference.
        order = np.lexsort((truths[:count], keys[:count]))
        keys, numbers = keys[order], numbers[order]
        is_repeat = np.concatenate([[False], keys[1:] == keys[:-1]])
        if is_repeat.any():
            place = min(np.flatnonzero(is_repeat), key=lambda place: numbers[place])
            self.warnings.append(
                f"{self._noun} {numbers[place]} repeats {self._noun} {numbers[place - 1]} in {listing(self._read)}; "
                f"{counted(int(is_repeat.sum()), 'repeat')} left out. Rows count from 0"
            )
        return keys[~is_repeat], numbers[~is_repeat]

    def _key(self, number: int, row: Mapping[str, Any], names: Sequence[str]) -> int:
        try:
            return tables.key_of([row[name] for name in names])
        except TypeError as error:
            raise Problem(
                f"{self._what}: {self._noun} {number} holds a value of the type {error}, which a pin cannot know again",
                "Put numbers, text, bytes, arrays or images into the columns that are read.",
            ) from None

    def _require_cells(self, number: int, row: Mapping[str, Any], read: Collection[str]) -> None:
        """A text may be blank beside another that is not, as a title may be."""
        empty = [name for name in read if tables.is_missing(row[name])]
        if all(tables.is_blank(row[name]) for name in read):
            empty = list(read)
        empty += [name for name in self._truths if name in row and tables.is_blank(row[name])]
        if empty:
            raise Problem(
                f'{self._what}: {self._noun} {number} has an empty cell in the column "{empty[0]}"',
                "Drop such rows, or fill their cells. Rows count from 0, below the header.",
            )

    def _no_column(self, asked: object, names: list[str], reader: str) -> Problem:
        quoted = f'"{asked}"' if isinstance(asked, str) else str(asked)  # A column that pandas calls 0 is "0" here.
        advice = nearest(quoted, (f'"{name}"' for name in names))
        for separator in ";\t|,":
            if any(asked in name.split(separator) for name in names):
                advice = f"Its header is {listing(names)}, so read the file with the separator {separator!r}."
        return Problem(f"{self._what}: the table has no column {quoted}, which {reader} reads", advice)

    def _encode(self, rows: RowsInCall, columns: _WatchedColumns) -> Values:
        names = list(columns)
        what = f"{self._what}: at {rows}, encode"
        with user_code(what):
            try:
                made = self._declared.encode(columns)
            except KeyError as error:
                if error.args and error.args[0] in columns.read - set(names):
                    raise self._no_column(error.args[0], names, "encode") from None
                raise
        if is_array(made):
            made = {UNNAMED: made}
        if not isinstance(made, Mapping):
            raise Problem(f"{what} returned a {type(made).__name__}", "Return a dict from input name to array.")
        counts = [count for count in map(_count_of_rows, made.values()) if count is not None] or [1]
        if rows.size not in counts:
            raise Problem(
                f"{what} got {counted(rows.size, 'row')} and returned {counts[0]:,}",
                "Return one entry on the first axis for each row. Filter or split rows in the table itself.",
            )
        return {str(name): value for name, value in made.items()}


class _WatchedColumns(dict[str, list[Any]]):
    """Notes which columns are read, so that an index or a corrected label does not make a row another."""

    def __init__(self, columns: Columns) -> None:
        super().__init__({name: list(cells) for name, cells in columns.items()})  # `encode` may change its lists.
        self.read: set[str] = set()

    def __getitem__(self, name: str) -> list[Any]:
        self.read.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self.read.add(name)
        return super().get(name, default)

    def pop(self, name: str, *default: Any) -> Any:
        self.read.add(name)
        return super().pop(name, *default)

    def __iter__(self) -> Iterator[str]:
        """With this, `dict(columns)` and `**columns` go through `__getitem__`."""
        return super().__iter__()

    def values(self) -> Any:
        return dict(self).values()

    def items(self) -> Any:
        return dict(self).items()


def _count_of_rows(value: Any) -> int | None:
    if isinstance(value, list | tuple) or is_array(value):
        with suppress(TypeError):  # An array without axes.
            return len(value)
    return None
