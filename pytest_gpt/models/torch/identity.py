"""A module's digest."""

from __future__ import annotations

from typing import Any

from pytest_gpt.core.identity import arrays_digest, digest, plain, source_of
from pytest_gpt.data.signature import as_array
from pytest_gpt.store.matched import Source


def fingerprint(module: Any) -> Source:
    """An export would say more, but takes seconds and changes with every release of the exporter.

    `identity` has the parameters, the structure, the source of the user's classes and the buffers of PyTorch's. The
    rest is what a call may have written, so it counts only by the module's outputs. Format 1's `sha256` has it all.
    """
    tensors = (*module.named_parameters(), *module.named_buffers())
    weights = {name: arrays_digest({name: as_array(tensor, f"model: the weight {name}")}) for name, tensor in tensors}
    structure, with_settings = [], []
    sources: dict[type, str] = {}
    lasting = {name for name, _ in module.named_parameters()}
    for name, part in module.named_modules():
        own = [kind for kind in type(part).__mro__[:-1] if not kind.__module__.startswith("torch.")]
        sources.update({kind: source_of(kind) for kind in own if kind not in sources})
        structure.append([name, type(part).__name__, "" if own else part.extra_repr()])
        with_settings.append([name, type(part).__name__, _settings(part) if own else part.extra_repr()])
        lasting.update(() if own else (buffer for buffer, _ in part.named_buffers(name, recurse=False)))
    return Source(
        type(module).__name__,
        digest([list(weights.values()), with_settings, list(sources.values())]),
        identity=digest([[weights[name] for name in weights if name in lasting], structure, list(sources.values())]),
    )


def of_program(program: Any) -> Source:
    """By its weights, and by its graph less the names that the tracer gave."""
    tensors = {**program.state_dict, **program.constants}
    weights = arrays_digest(
        {name: as_array(t, f"model: {name}") for name, t in tensors.items() if hasattr(t, "detach")}
    )
    graphs = [_operations(part.graph) for part in program.graph_module.modules() if hasattr(part, "graph")]
    return Source("ExportedProgram", digest([weights, graphs]))


def _operations(graph: Any) -> list[str]:
    from torch.fx.node import map_arg

    places = {node: f"%{index}" for index, node in enumerate(graph.nodes)}
    return [f"{node.op} {node.target} {map_arg((node.args, dict(node.kwargs)), places.get)}" for node in places]


def _settings(part: Any) -> dict[str, str | None]:
    settings = {key: plain(value) for key, value in vars(part).items() if key[0] != "_" and key != "training"}
    return {key: text for key, text in settings.items() if text not in (None, "None", "[]")}
