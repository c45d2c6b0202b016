"""A case as an `.npz` file with no pickle: its arrays under their own names, and the rest as JSON in `case`."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import os
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from pytest_gpt.core import files
from pytest_gpt.core.problem import reason
from pytest_gpt.core.schema import from_plain
from pytest_gpt.topk.cases.inputs import PER_ROW, Inputs
from pytest_gpt.topk.cases.plan import LAYOUTS, Case
from pytest_gpt.topk.cases.suite import Suite, declare
from pytest_gpt.topk.harness.probes import PROBES
from pytest_gpt.topk.oracle import arrays
from pytest_gpt.topk.oracle.arrays import Array
from pytest_gpt.topk.oracle.rules import one_of, whole

FORMAT = 2
_DENSE_CELLS = 1 << 22
"""A larger batch is stored as its distinct rows and their `order`."""


@dataclasses.dataclass(frozen=True)
class Saved:
    name: str
    case: Case
    inputs: Inputs | None
    """None for the case's own."""
    suite: Suite


def write(folder: Path, case: Case, inputs: Inputs, suite: Suite) -> Path:
    inputs = inputs.dense() if inputs.rows * inputs.width <= _DENSE_CELLS else inputs
    text = _header(case, suite, k=inputs.k, dtype=inputs.form.name, layout=inputs.layout, paged=inputs.paged)
    stored = inputs.arrays() | ({"scores": inputs.bits} if inputs.form.name == "bfloat16" else {})
    stored |= {} if inputs.order is None else {"order": inputs.order}
    rows = b"" if inputs.order is None else inputs.order.tobytes()
    content = (text + dataclasses.replace(inputs, order=None).digest()).encode() + rows
    return _write(folder / f"{case.family}-{hashlib.sha256(content).hexdigest()[:10]}.npz", text, stored)


def write_running(folder: Path, case: Case, suite: Suite) -> Path:
    """Only what the inputs are drawn from."""
    return _write(folder / f"running-{os.getpid()}.npz", _header(case, suite, drawn=dataclasses.asdict(case)), {})


def _header(case: Case, suite: Suite, **more: Any) -> str:
    options = suite.options() | {"only": None, "save_to": False}
    return json.dumps({"format": FORMAT, "name": case.name, "probe": case.probe, **more, "options": options})


def _write(path: Path, header: str, stored: dict[str, Array]) -> Path:
    if not path.parent.exists():
        with files.atomic(path.with_name(".gitignore")) as file:
            file.write(b"*\n")
    with files.atomic(path) as file:
        np.savez_compressed(file, case=np.array(header), **stored)
    return path


def read(path: Path) -> Saved:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as stored:
            header = json.loads(str(stored["case"]))
            given = {name: stored[name] for name in (*PER_ROW, "order") if name in stored}
        if header["format"] not in range(1, FORMAT + 1):
            raise ValueError(f"its format is {header['format']!r}, and this pytest-gpt reads {FORMAT}; upgrade it")
        one_of("probe", header["probe"], ("once", *PROBES))
        suite = declare(header["options"])
        if "drawn" in header:
            return Saved(header["name"], from_plain(Case, header["drawn"]), None, suite)
        one_of("layout", header["layout"], LAYOUTS)
        given["scores"] = arrays.view(given["scores"], arrays.format_of(header["dtype"], "dtype").name)
        inputs = Inputs(k=whole("k", header["k"], 1), layout=header["layout"], paged=bool(header.get("paged")), **given)
        inputs.in_order(inputs.windows()[0])
        case = Case("saved", inputs.k, inputs.form.name, inputs.rows, inputs.width, probe=header["probe"])
        return Saved(header["name"], case, inputs, suite)
    except (OSError, ValueError, TypeError, LookupError, EOFError, zipfile.BadZipFile) as error:
        raise ValueError(f"{path} is not a case that check_topk saved: {reason(error, 300)}") from None
