"""Low precision as `torch.autocast` has it: products run in it, and all else keeps its type.

The weights are converted once. Inductor fuses the other casts into the kernels on either side.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from pytest_gpt.backends.inductor import undocumented

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}

_LOWERED = "pytest_gpt_dtype"
"""The key in a node's `meta` that marks a cast of ours, and holds its type."""
_PRODUCTS = {
    *("addmm", "baddbmm", "bmm", "einsum", "linear", "matmul", "mm", "scaled_dot_product_attention"),
    *("convolution", "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
}


def convert(program: Any, whole: str, by_module: Mapping[str, str]) -> set[str]:
    """Rewrite an `ExportedProgram`. Return the modules whose precision was used, and "" if `whole` was."""
    used = set()
    for part in _under_autocast(program.graph_module):
        for node in list(part.graph.nodes):
            if not (_is_product(node) and _is_fp32(node)):
                continue
            # The innermost module with a precision of its own decides.
            owner = next((path for path in reversed(_modules(node)) if path in by_module), "")
            used.add(owner)
            precision = by_module.get(owner, whole)
            if precision in DTYPES:
                _lower(node, DTYPES[precision])
    _convert_weights(program)
    for part in program.graph_module.modules():
        part.recompile()
    for spec, result in zip(program.graph_signature.output_specs, program.graph.output_node().args[0], strict=True):
        if isinstance(result, torch.fx.Node):
            spec.arg.name = result.name
    return used


def _under_autocast(part: Any, is_enabled: bool = True) -> Iterator[Any]:
    """This graph and those inside it, but for the blocks that turn autocast off, as rotary embeddings do."""
    if is_enabled:
        yield part
    switched = undocumented.autocast_blocks(part)
    for name, inner in part.named_children():
        yield from _under_autocast(inner, switched.get(name, is_enabled))


def _modules(node: Any) -> list[str]:
    """The modules that a node is in, outermost first, by their names in the user's module."""
    return [path.removeprefix("inner.") for path, _ in node.meta.get("nn_module_stack", {}).values()]


def _is_product(node: Any) -> bool:
    operator = getattr(node.target, "overloadpacket", None)
    return getattr(operator, "__name__", "") in _PRODUCTS


def _is_fp32(node: Any) -> bool:
    return getattr(node.meta.get("val"), "dtype", None) is torch.float32


def _lower(node: Any, dtype: Any) -> None:
    """Run a node in `dtype`: cast its fp32 inputs to that, and its result back."""
    for source in filter(_is_fp32, node.all_input_nodes):
        with node.graph.inserting_before(node):
            node.replace_input_with(source, _cast(source, dtype))
    users = list(node.users)
    with node.graph.inserting_after(node):
        restored = _cast(node, torch.float32)
    node.meta["val"] = node.meta["val"].to(dtype)
    for user in users:
        user.replace_input_with(node, restored)


def _cast(node: Any, dtype: Any) -> Any:
    cast = node.graph.call_function(torch.ops.aten._to_copy.default, (node,), {"dtype": dtype})
    cast.meta |= {"val": node.meta["val"].to(dtype), _LOWERED: dtype}
    return cast


def _convert_weights(program: Any) -> None:
    """Store a weight in the low type, and drop its casts, if all its users are our casts to that one type."""
    names = program.graph_signature.inputs_to_parameters
    for node in program.graph.find_nodes(op="placeholder"):
        casts = list(node.users)
        dtypes = {cast.meta.get(_LOWERED) for cast in casts}
        if node.name not in names or len(dtypes) != 1 or None in dtypes:
            continue
        (dtype,) = dtypes
        weight = program.state_dict[names[node.name]].detach().to(dtype)
        program.state_dict[names[node.name]] = torch.nn.Parameter(weight, requires_grad=False)
        node.meta["val"] = node.meta["val"].to(dtype)
        for cast in casts:
            cast.replace_all_uses_with(node)
            program.graph.erase_node(cast)
