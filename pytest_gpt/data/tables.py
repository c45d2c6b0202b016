"""The kinds of table that `Rows` takes, behind one way of reading them, and what a cell holds."""

from __future__ import annotations

import datetime
import decimal
import hashlib
import json
import math
import os
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pytest_gpt.core.identity import arrays_digest
from pytest_gpt.core.problem import Problem, listing

Columns = dict[str, list[Any]]

_KNOWN_BY_TEXT = (datetime.date, datetime.time, datetime.timedelta, decimal.Decimal, uuid.UUID, os.PathLike)


@dataclass(frozen=True)
class Table:
    length: int
    take: Callable[[list[int]], Columns]
    """The rows at these positions. Only they are brought into Python's own types."""


def table_of(given: Any, what: str) -> Table:
    """Each library's table is known by its methods, so that none is imported."""
    if hasattr(given, "iloc") and hasattr(given, "columns"):  # pandas
        return Table(len(given), lambda rows: given.iloc[rows].to_dict("list"))
    if hasattr(given, "iter_rows"):  # Polars
        return Table(len(given), lambda rows: given[rows].to_dict(as_series=False))
    if hasattr(given, "to_pydict"):  # Arrow
        whole = given.combine_chunks() if hasattr(given, "combine_chunks") else given  # Or each take would do that.
        return Table(len(given), lambda rows: whole.take(rows).to_pydict())
    if hasattr(given, "features") and hasattr(given, "__len__"):  # Hugging Face
        return Table(len(given), lambda rows: {name: list(cells) for name, cells in given[rows].items()})
    if isinstance(given, list | tuple):
        return _of_dicts(given, what)
    if isinstance(given, str | os.PathLike):
        advice = f"Read the file first, as in Rows(pandas.read_csv({os.fspath(given)!r}), ...)."
    elif isinstance(given, Mapping):
        advice = (
            f"If {listing(list(map(str, given)))} are splits, choose one. If they are columns, make a frame of them."
        )
    else:
        advice = "Give a list of dicts, a pandas or Polars frame, an Arrow table or a Hugging Face data set."
    raise Problem(f"{what}: Rows takes a table, not a {type(given).__name__}", advice)


def _of_dicts(rows: Sequence[Any], what: str) -> Table:
    names: dict[str, None] = {}
    for number, row in enumerate(rows):
        if not isinstance(row, Mapping):
            raise Problem(
                f"{what}: row {number} is a {type(row).__name__}, not a dict", 'Write each row as in {"text": ...}.'
            )
        names.update(dict.fromkeys(row))
    return Table(len(rows), lambda numbers: {name: [rows[number].get(name) for number in numbers] for name in names})


def is_missing(cell: object) -> bool:
    """Whether it is what one of the libraries reads an empty cell as."""
    if isinstance(cell, float | np.floating):
        return math.isnan(cell)
    return cell is None or type(cell).__name__ in ("NAType", "NaTType")


def is_blank(cell: object) -> bool:
    return is_missing(cell) or (isinstance(cell, str) and not cell.strip())


def key_of(cells: Sequence[object]) -> int:
    """64 bits that stand for these cells, on any machine. Raises TypeError for a cell that has no lasting form."""
    # pandas reads a column of whole numbers as floats once the file has an empty row.
    plain = [int(cell) if isinstance(cell, float) and cell.is_integer() else cell for cell in cells]
    text = json.dumps(plain, default=_for_a_key)
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "big")


def storable(cell: object) -> object:
    """A date and the like become text, since a sample holds only arrays, numbers and strings."""
    if is_missing(cell):
        return None
    if isinstance(cell, _KNOWN_BY_TEXT):
        return str(cell)
    return cell


def _for_a_key(cell: Any) -> object:
    if isinstance(cell, _KNOWN_BY_TEXT):
        return str(cell)
    if isinstance(cell, bytes):
        return hashlib.sha256(cell).hexdigest()
    if isinstance(cell, np.generic):
        return cell.item()
    if hasattr(cell, "__array__") or hasattr(cell, "__array_interface__"):  # A tensor or an image.
        return arrays_digest({"": np.asarray(cell)})
    raise TypeError(type(cell).__name__)
