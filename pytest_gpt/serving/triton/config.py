"""A model's `config.pbtxt`, in protobuf's text format."""

from __future__ import annotations

import json

from pytest_gpt.core.problem import Problem
from pytest_gpt.data.signature import Tensor, kind_of
from pytest_gpt.serving.triton.plan import TYPES, Plan


def text(plan: Plan) -> str:
    """It has no `name`, so that the model goes by its folder's, and a user can rename that."""
    form = plan.form
    lines = [f"backend: {_quoted(plan.backend)}"]
    if plan.is_native:
        lines.append(f"default_model_filename: {_quoted(plan.engine_file)}")
    lines.append(f"max_batch_size: {plan.max_batch_size}")
    if plan.max_batch_size:
        lines.append("dynamic_batching { }")
    for name, tensor in plan.signature.inputs.items():
        fields = _tensor_fields(name, tensor, plan)
        if name in plan.signature.optional:
            fields += " optional: true"
        lines.append(f"input {{ {fields} }}")
    for name, tensor in plan.signature.outputs.items():
        lines.append(f"output {{ {_tensor_fields(name, tensor, plan)} }}")
    # Left to itself, Triton moves a model to the GPUs. `load()` finds its own device, and would do so once for each.
    kind = "KIND_GPU" if form.on_gpu else "KIND_CPU"
    lines.append(f"instance_group {{ count: 1 kind: {kind} }}")
    if form.optimization:
        lines.append(f"optimization {{ {form.optimization} }}")
    parameters = form.parameters
    if not plan.is_native:
        scalars = [name for name, tensor in plan.signature.inputs.items() if tensor.shape == ()]
        parameters = {"scalar_inputs": json.dumps(scalars), "called_in_a_loop": json.dumps(plan.is_in_loop)}
    for key, value in parameters.items():
        lines.append(f"parameters {{ key: {_quoted(key)} value {{ string_value: {_quoted(value)} }} }}")
    return "\n".join(lines) + "\n"


def _tensor_fields(name: str, tensor: Tensor, plan: Plan) -> str:
    return f"name: {_quoted(name)} data_type: {_data_type(name, tensor)} {_dims(tensor, plan.max_batch_size > 0)}"


def _data_type(name: str, tensor: Tensor) -> str:
    if tensor.dtype.name in TYPES:
        return TYPES[tensor.dtype.name]
    # Triton's Python backend gives no NumPy array of bfloat16 or the like, and float32 holds all of their values.
    if kind_of(tensor.dtype) == "float" and tensor.dtype.itemsize < 4:
        return TYPES["float32"]
    raise Problem(
        f'Triton has no type for "{name}", which is {tensor.dtype.name}',
        "Give the model inputs and outputs of ordinary types, and convert inside it.",
    )


def _dims(tensor: Tensor, is_batched: bool) -> str:
    """Triton wants at least one axis, and leaves out the batch's."""
    if tensor.shape is None:  # Only an output of the Python backend, whose shape Triton does not check.
        return "dims: [-1]"
    sizes = [-1 if size is None else size for size in tensor.shape]
    if is_batched and len(sizes) == 1:
        return "dims: [1] reshape { shape: [] }"
    if is_batched:
        sizes = sizes[1:]
    return f"dims: {sizes or [1]}"


def _quoted(text: str) -> str:
    """A string literal in which all but plain ASCII is escaped, byte by byte."""
    pieces = []
    for byte in text.encode():
        if chr(byte) in '"\\' or not ord(" ") <= byte <= ord("~"):
            pieces.append(f"\\{byte:03o}")
        else:
            pieces.append(chr(byte))
    return '"' + "".join(pieces) + '"'
