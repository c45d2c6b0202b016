"""`pytest-gpt init`: a first test, written from a model's inputs and outputs."""

from __future__ import annotations

import glob
import os
import shlex
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import onnx

from pytest_gpt.cli import first_tolerance, output, synthetic_samples
from pytest_gpt.cli.project import Project
from pytest_gpt.cli.synthetic_samples import literal
from pytest_gpt.core import files
from pytest_gpt.core.arrays import Arrays
from pytest_gpt.core.problem import Problem
from pytest_gpt.data.paths import Paths
from pytest_gpt.data.samples import named
from pytest_gpt.data.signature import Signature
from pytest_gpt.data.sources import SampleSource
from pytest_gpt.models.onnx import onnx_files
from pytest_gpt.store import git
from pytest_gpt.store.pins import LARGE_BYTES

_ROUTES = 'routes="auto",'


def run(arguments: Namespace) -> int:
    path: Path = arguments.model
    if not os.path.isfile(path):
        raise Problem(f"{path} is not a file", "Give the path of an .onnx file.")
    if path.suffix in (".pt", ".pth", ".safetensors", ".engine", ".plan"):
        raise Problem(f"{path} is not an ONNX model", "Export it to ONNX. A marker takes a torch.nn.Module too.")
    name = files.slug(path.stem, 40).replace("-", "_") or "model"
    folder = "tests" if os.path.isdir("tests") else ""
    test: Path = arguments.output or Path(folder, f"test_{name}.py")
    _check(arguments, test)
    project = Project.of(arguments)
    model = onnx_files.read_graph(path, str(path))
    size = sum(part.stat().st_size for part in (path, *onnx_files.weight_files(model, path.parent, str(path))))
    signature = onnx_files.signature(model, str(path))

    source = _test_source(arguments, model, signature, name, test)
    with files.atomic(test) as file:
        file.write(source.encode())
    written = [str(test)]
    if project.ini is None and not arguments.rootdir:
        with open("pytest.ini", "x", encoding="utf-8") as ini:
            ini.write("# This file makes its folder pytest's rootdir, where trt_pins/ lives.\n[pytest]\n")
        written.append("pytest.ini")
    if git.forbid_merges(project.store.root, project.store.folder, project.store.root / ".gitattributes"):
        written.append(os.path.relpath(project.store.root / ".gitattributes"))

    notes = []
    if not arguments.data:
        notes.append("Its samples are made up, so it tries no lower precision. Give it real ones.")
    if not Path(os.path.abspath(path)).is_relative_to(project.store.root):
        notes.append("The model lies outside this project. Move it in, or a fresh clone will not find it.")
    if size > LARGE_BYTES:
        notes.append(
            f"The model has {size / 1e6:.0f} MB, and git keeps every version. Before the first commit, put it under "
            "Git LFS; do the same for trt_pins/engines/, or set trt_store."
        )
    steps = [
        f"Tune and pin it:  {shlex.join(['pytest', test.as_posix(), '--trt-update'])}",
        f"Then commit what was written, the model and {project.store.name(project.store.folder)}/.",
    ]
    document = {"written": written, "notes": notes}
    return output.result(arguments, document, [f"Wrote {', '.join(written)}.", *notes, *steps])


def _test_source(arguments: Namespace, model: onnx.ModelProto, signature: Signature, name: str, test: Path) -> str:
    """The text of the file `test`, whose one function is `test_NAME`."""
    path = arguments.model
    head = ["import pytest", "", "from pytest_gpt import Latency, Tolerance"]
    keywords = [f"model={_from_test(path, test)},"]
    if arguments.data:
        samples = _given_samples(arguments.data, signature)
        keywords += [f"data={_from_test(Path(arguments.data), test)},", _ROUTES]
    else:
        generator = synthetic_samples.function(model, path, signature, arguments.shape)
        samples = synthetic_samples.samples_of(generator)
        head = ["import numpy as np", *head, "", "", generator]
        keywords += [
            'data=made_up_samples,  # or "samples/*.npz", with one call\'s inputs in each file',
            "# Only real samples can admit a lower precision. Once you have them, search with:",
            f"# {_ROUTES}",
        ]
    keywords += [*first_tolerance.lines(path, signature, samples), "latency=Latency(max_regression=0.05),"]
    marker = ["@pytest.mark.trt_tune(", *(f"    {line}" for line in keywords), ")"]
    body = [
        f"def test_{name}(trt_engine):",
        '    """The marker is the test. Keep trt_engine, so that it cannot pass where the plugin is not loaded."""',
    ]
    return "\n".join([*head, "", "", *marker, *body, ""])


def _check(arguments: Namespace, test: Path) -> None:
    if os.path.lexists(test):
        raise Problem(f"{test} exists, and was left as it is", "Name another file with --output.")
    if test.suffix != ".py":
        raise Problem(f"--output: {test} is not a Python file", "Give a name such as tests/test_encoder.py.")
    if arguments.data and arguments.shape:
        raise Problem("--shape is for made-up samples, and --data gives real ones", "Leave one of them out.")
    if arguments.data and not (os.path.exists(arguments.data) or glob.glob(arguments.data, recursive=True)):
        raise Problem(f"--data: nothing is at {arguments.data}", "Give a file, a folder or a glob of samples.")


def _from_test(path: Path, test: Path) -> str:
    """A path as a Python string, relative to the test's folder where it can be."""
    try:
        return literal(Path(os.path.relpath(path, test.parent)).as_posix())
    except ValueError:  # On another drive.
        return literal(path.absolute().as_posix())


def _given_samples(data: str, signature: Signature) -> Iterator[Arrays]:
    here = Path.cwd()
    for _, values in SampleSource("data", data, Paths(here, here, here)):
        yield signature.bind(named(values, signature, {}, "data"), "data")
