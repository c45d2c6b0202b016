"""Writing a model repository. Each engine is a model whose version 1 is its export, which `load()` still opens."""

from __future__ import annotations

import os
import shlex
import shutil
import tempfile
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from pytest_gpt.core.problem import Problem, listing
from pytest_gpt.serving.exportable import Exportable
from pytest_gpt.serving.triton import config, plan
from pytest_gpt.store import export
from pytest_gpt.store.pin import Pin

_LONE_MODEL = "model"
_VERSION = "1"
_PYTHON_MODEL = Path(__file__).with_name("model.py")


@dataclass(frozen=True)
class Model:
    """What the user is told of one model in a repository."""

    name: str
    backend: str
    why_python: str
    max_batch_size: int
    why_unbatched: str


def write(folder: Path, exportable: Exportable) -> list[Model]:
    """Write the repository to a new or empty folder. If anything fails, `folder` is left as it was."""
    export.require_unused(folder)
    folder = Path(os.path.realpath(folder))
    with ExitStack() as undo:
        for missing in reversed([path for path in (folder, *folder.parents) if not path.exists()]):
            missing.mkdir(exist_ok=True)
            undo.callback(_remove_if_empty, missing)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".partial-") as name:
            exported, partial = Path(name, "export"), Path(name, "models")
            exportable.write(exported)
            models = _arrange(exportable.pin, exported, partial)
            for model in models:
                (partial / model.name).rename(folder / model.name)
                undo.callback(shutil.rmtree, folder / model.name, ignore_errors=True)
        undo.pop_all()
    return models


def lines(folder: Path, pin: Pin, models: list[Model]) -> list[str]:
    """What was decided for each model, and what is left for the user to do."""
    told = []
    for model in models:
        if model.why_python:
            told.append(f"{model.name}: Triton's python backend around load(), since {model.why_python}.")
        else:
            told.append(
                f"{model.name}: Triton's {model.backend} backend. It should have {pin.matched.platform.runtime}."
            )
        if model.max_batch_size:
            told.append(f"  Dynamic batching is on, up to {model.max_batch_size} rows.")
        else:
            told.append(f"  Dynamic batching is off, since {model.why_unbatched}.")
        version = folder / model.name / _VERSION
        if model.why_python:
            told.append(f"  Triton's Python needs what {version / export.REQUIREMENTS_FILE} lists.")
        if pin.matched.plugins:
            names = listing([plugin.name for plugin in pin.matched.plugins])
            told.append(f"  Copy {names} into {version / 'plugins'}.")
    return [*told, f"Serve it:  {shlex.join(['tritonserver', f'--model-repository={folder}'])}"]


def _arrange(pin: Pin, exported: Path, repository: Path) -> list[Model]:
    """Move an export's files into models. The folder of each part is a whole export, with the assets."""
    parts = list(dict.fromkeys(pin.engine_parts)) or [""]
    models = []
    for part in parts:
        name = part or _LONE_MODEL
        version = repository / name / _VERSION
        version.parent.mkdir(parents=True)
        (exported / part).rename(version)
        planned = plan.make(pin, part, version)
        (version.parent / "config.pbtxt").write_bytes(config.text(planned).encode())
        if not planned.is_native:
            _add_python_model(version)
        models.append(
            Model(name, planned.backend, planned.form.obstacle, planned.max_batch_size, planned.why_unbatched)
        )
    return models


def _add_python_model(version: Path) -> None:
    place = version / _PYTHON_MODEL.name
    if place.exists():
        raise Problem(f"the engine has a file {place.name}, and Triton needs that name", "Rename it, and pin again.")
    shutil.copyfile(_PYTHON_MODEL, place)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
