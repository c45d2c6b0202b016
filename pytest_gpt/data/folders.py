"""Which of a folder's one-array files belong to one sample, going by their names."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from pytest_gpt.core.problem import Problem, listing

_REFERENCE = re.compile(r"(?<![a-z])(out|output|ref|reference|expected|golden|target|label|logit|y)s?(?![a-z])", re.I)


def samples_in(arrays: Sequence[Path], listed: bool, what: str) -> list[dict[str, Path]]:
    """Each sample's files by key; nothing if every file is a sample of its own, as 0.npy and 1.npy are.

    Files that a glob has `listed` are samples of their own, unless some look like references.
    """
    if arrays and all(path.suffix == ".pb" for path in arrays) and not listed:
        return [{path.stem: path for path in arrays}]
    kinds = {_kind(path) for path in arrays}
    has_references = any(_REFERENCE.search(kind) for kind in kinds)
    if len(kinds) < 2 or (listed and not has_references):
        return []
    if len(kinds) == len(arrays):  # ids.npy and mask.npy
        return [{path.stem: path for path in arrays}]
    numbered: dict[tuple[str, ...], dict[str, Path]] = {}
    for path in arrays:
        numbered.setdefault(tuple(re.findall(r"\d+", path.stem)), {})[_kind(path)] = path
    if len(numbered) * len(kinds) == len(arrays) == sum(map(len, numbered.values())):  # x_0, y_0, x_1, y_1
        return list(numbered.values())
    if all(re.fullmatch(r"(input|output)_\d+", path.stem) for path in arrays):  # input_0, input_1, output_0
        return [{path.stem: path for path in arrays}]
    if has_references:
        raise Problem(
            f"{what}: {listing([path.name for path in arrays])} look like inputs and references, and do not pair up",
            "Give each number one file of each kind, or save each sample as one .npz file.",
        )
    return []


def _kind(path: Path) -> str:
    return re.sub(r"\d+", "", path.stem).strip("_-. ")
