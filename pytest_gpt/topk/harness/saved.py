"""A failing case as an `.npz` file with no pickle: its arrays under their own names, and the rest as JSON in `case`."""

from __future__ import annotations

import hashlib
import json
import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pytest_gpt.core.problem import reason
from pytest_gpt.store import files
from pytest_gpt.topk.cases.inputs import PER_ROW, Inputs
from pytest_gpt.topk.cases.plan import LAYOUTS
from pytest_gpt.topk.cases.suite import Suite, declare
from pytest_gpt.topk.harness.probes import PROBES
from pytest_gpt.topk.oracle import arrays
from pytest_gpt.topk.oracle.rules import one_of, whole

FORMAT = 1


@dataclass(frozen=True)
class Saved:
    name: str
    probe: str
    inputs: Inputs
    suite: Suite


def write(folder: Path, saved: Saved) -> Path:
    inputs = saved.inputs
    header = {"format": FORMAT, "name": saved.name, "probe": saved.probe, "k": inputs.k, "dtype": inputs.form.name}
    text = json.dumps({**header, "layout": inputs.layout, "options": saved.suite.options()})
    stored = inputs.arrays() | ({"scores": inputs.bits} if inputs.form.name == "bfloat16" else {})
    if not folder.exists():
        with files.atomic(folder / ".gitignore") as file:
            file.write(b"*\n")
    digest = hashlib.sha256((text + inputs.digest()).encode()).hexdigest()[:10]
    path = folder / f"{saved.name.partition('-')[0]}-{digest}.npz"
    with files.atomic(path) as file:
        np.savez_compressed(file, case=np.array(text), **stored)
    return path


def read(path: Path) -> Saved:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as stored:
            header = json.loads(str(stored["case"]))
            given = {name: stored[name] for name in PER_ROW if name in stored}
        if header["format"] != FORMAT:
            raise ValueError(f"its format is {header['format']!r}, and this pytest-gpt reads {FORMAT}; upgrade it")
        one_of("probe", header["probe"], tuple(PROBES))
        one_of("layout", header["layout"], LAYOUTS)
        given["scores"] = arrays.view(given["scores"], arrays.format_of(header["dtype"], "dtype").name)
        inputs = Inputs(k=whole("k", header["k"], 1), layout=header["layout"], **given)
        inputs.windows()
        return Saved(header["name"], header["probe"], inputs, declare(header["options"]))
    except (OSError, ValueError, TypeError, LookupError, EOFError, zipfile.BadZipFile) as error:
        raise ValueError(f"{path} is not a case that check_topk saved: {reason(error, 300)}") from None
