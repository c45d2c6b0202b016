"""Stand-in samples for a first test: a NumPy expression for each input, tried on the model."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import numpy as np
import onnx

from pytest_gpt.backends import registry
from pytest_gpt.core.arrays import Arrays
from pytest_gpt.core.engine import Engine
from pytest_gpt.core.problem import Problem, nearest
from pytest_gpt.data.signature import Signature, Tensor, as_array, kind_of
from pytest_gpt.limits.accuracy.judging import has_nan
from pytest_gpt.worker.client import Loaded, Worker, WorkerError
from pytest_gpt.worker.server import Server

SAMPLES = 8
_BATCH = 2
_TIMEOUT = 600
_FREE_SIZES = (32, 224, 1)
"""Tried in turn for the free axes other than the first."""

Shape = tuple[int, ...]


def function(model: onnx.ModelProto, path: Path, signature: Signature, given: Sequence[str]) -> str:
    """The source of `made_up_samples`, whose samples the model has run."""
    fixed = dict(_given_shapes(given, signature))
    failures = []
    for size in _FREE_SIZES:
        shapes = {name: fixed.get(name) or _shape(name, tensor, size) for name, tensor in signature.inputs.items()}
        source = _source({name: _values(name, signature.inputs[name], shapes[name], model) for name in shapes})
        failure = _failure(source, path)
        if not failure:
            return source
        failures.append(failure)
    raise Problem(
        f"{path} does not run on made-up samples",
        "Give real samples with --data=PATH, or each input's shape, as in --shape=x=1x3x224x224.",
        details=[("inputs", ", ".join(f"{n} {t}" for n, t in signature.inputs.items())), ("reason", failures[0])],
    )


def _given_shapes(given: Sequence[str], signature: Signature) -> Iterator[tuple[str, Shape]]:
    for text in given:
        name, _, sizes = text.rpartition("=")
        if not name or not re.fullmatch(r"[1-9][0-9]{0,8}([x,][1-9][0-9]{0,8})*", sizes):
            raise Problem(f"--shape: {text!r} is not a name and sizes", "Write it as in --shape=x=1x3x224x224.")
        if name not in signature.inputs:
            raise Problem(f'--shape: the model has no input "{name}"', nearest(name, signature.inputs))
        shape = tuple(map(int, re.split("[x,]", sizes)))
        if not signature.inputs[name].takes(shape):
            raise Problem(f'--shape: "{name}" takes {signature.inputs[name]}, not {shape}', "Only a ? can vary.")
        yield name, shape


def _shape(name: str, tensor: Tensor, size: int) -> Shape:
    if tensor.shape is None:
        raise Problem(f'the model gives no shape for "{name}"', f"Add --shape={name}=2x16 or the like, or --data.")
    free = [_BATCH, *[size] * len(tensor.shape)]
    if len(tensor.shape) == 4:  # Most likely an image, with three channels.
        free[1] = 3
    return tuple(declared or guess for declared, guess in zip(tensor.shape, free, strict=False))


def _values(name: str, tensor: Tensor, shape: Shape, model: onnx.ModelProto) -> str:
    """The source of an expression for one input. Its name hints at which values are valid."""
    kind = kind_of(tensor.dtype)
    hint = name.lower()
    cast = f'.astype("{tensor.dtype.name}")'
    if kind == "string":
        return f'rng.choice(["red", "green", "blue"], {shape})'
    if "mask" in hint:
        return f"np.ones({shape}){cast}"
    if kind == "float":
        return f"rng.uniform(-1, 1, {shape}){cast}"
    if "type_id" in hint or "segment" in hint:
        return f"np.zeros({shape}){cast}"
    if "position" in hint and shape:
        return f"np.broadcast_to(np.arange({shape[-1]}), {shape}){cast}"
    limit = 256 if tensor.dtype == np.uint8 else _table_rows(name, model)
    return f"rng.randint(0, {limit}, {shape}){cast}"


def _table_rows(name: str, model: onnx.ModelProto) -> int:
    """The size of the smallest embedding that this input looks up. Without one, 0 and 1 are the safest values."""
    tables = {tensor.name: tensor.dims for tensor in model.graph.initializer}
    indices = {name}
    sizes = []
    for node in model.graph.node:
        if node.op_type in ("Cast", "Reshape", "Identity") and indices.intersection(node.input[:1]):
            indices.update(node.output)
        elif node.op_type == "Gather" and indices.intersection(node.input[1:]) and tables.get(node.input[0]):
            axis = next((attribute.i for attribute in node.attribute if attribute.name == "axis"), 0)
            sizes += list(tables[node.input[0]])[axis:][:1]
    return min(sizes, default=2)


def _source(values: Mapping[str, str]) -> str:
    return "\n".join(
        [
            "def made_up_samples():",
            '    """Replace these with real inputs: random ones say little about accuracy."""',
            "    rng = np.random.RandomState(0)  # Its numbers are the same in every NumPy.",
            f"    for _ in range({SAMPLES}):",
            "        yield {",
            *(f"            {literal(name)}: {expression}," for name, expression in values.items()),
            "        }",
        ]
    )


def literal(text: str) -> str:
    """A Python string, in double quotes where that takes no escapes."""
    if text.isprintable() and '"' not in text and "\\" not in text:
        return f'"{text}"'
    return ascii(text)


@contextmanager
def loaded_model(path: Path) -> Iterator[Loaded]:
    with closing(Worker(registry.find(registry.REFERENCE), _TIMEOUT)) as worker, ExitStack() as stack:
        try:
            loaded = stack.enter_context(worker.load(Engine.of([path.absolute()])))
        except WorkerError as fault:
            raise Problem(
                f"{registry.REFERENCE} cannot load {path}, so it cannot compute the references",
                "Repair the model, or give samples that carry their references with --data=PATH.",
                details=[("reason", str(fault)[:400])],
            ) from None
        yield loaded


def samples_of(source: str) -> Iterator[Arrays]:
    scope: dict[str, object] = {"np": np}
    # The very text of the test is tried. The model's part in it is only its input names, as literals.
    exec(source, scope)
    samples = scope["made_up_samples"]
    assert callable(samples)
    return ({name: as_array(value, name) for name, value in sample.items()} for sample in samples())


def _failure(source: str, path: Path) -> str | None:
    """Why the model does not run on the samples that `source` makes. None if it does."""
    with loaded_model(path) as loaded:
        try:
            for inputs in samples_of(source):
                if any(map(has_nan, loaded.worker.ask(Server.run, loaded.handle, inputs).values())):
                    return "an output has NaN"
        except (WorkerError, MemoryError, ValueError) as error:
            return str(error)[:400]
    return None
