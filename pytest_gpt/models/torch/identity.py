"""A module's digest."""

from __future__ import annotations

from typing import Any

from pytest_gpt.core.identity import arrays_digest, digest, plain, source_of
from pytest_gpt.data.signature import as_array
from pytest_gpt.store.matched import Source


def fingerprint(module: Any) -> Source:
    """Digest a module without exporting it. An export takes seconds, and changes with every release of the exporter.

    `identity` covers the parameters, the structure, the source of the user's classes and the buffers of PyTorch's.
    A call may have written to anything else, so that counts only by the module's outputs. `sha256` also covers all
    buffers and the settings of the user's classes; pins of format 1 are compared by it.
    """
    weights = {}
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        weights[name] = arrays_digest({name: as_array(tensor, f"model: the weight {name}")})
    lasting = {name for name, _ in module.named_parameters()}
    sources: dict[type, str] = {}
    structure = []
    with_settings = []
    for name, submodule in module.named_modules():
        class_name = type(submodule).__name__
        users_classes = _users_classes(submodule)
        for kind in users_classes:
            if kind not in sources:
                sources[kind] = source_of(kind)
        if users_classes:
            structure.append([name, class_name, ""])
            with_settings.append([name, class_name, _settings(submodule)])
        else:
            structure.append([name, class_name, submodule.extra_repr()])
            with_settings.append([name, class_name, submodule.extra_repr()])
            lasting.update(buffer for buffer, _ in submodule.named_buffers(name, recurse=False))
    lasting_weights = [weights[name] for name in weights if name in lasting]
    return Source(
        type(module).__name__,
        digest([list(weights.values()), with_settings, list(sources.values())]),
        identity=digest([lasting_weights, structure, list(sources.values())]),
    )


def _users_classes(module: Any) -> list[type]:
    """The module's class and its bases, but for `object` and PyTorch's own."""
    return [kind for kind in type(module).__mro__[:-1] if not kind.__module__.startswith("torch.")]


def of_program(program: Any) -> Source:
    """Digest an `ExportedProgram` by its weights and its graph."""
    weights = {}
    for name, value in {**program.state_dict, **program.constants}.items():
        if hasattr(value, "detach"):
            weights[name] = as_array(value, f"model: {name}")
    graphs = [_operations(module.graph) for module in program.graph_module.modules() if hasattr(module, "graph")]
    return Source("ExportedProgram", digest([arrays_digest(weights), graphs]))


def _operations(graph: Any) -> list[str]:
    """A line for each node of the graph. Nodes go by their places, since the names that the tracer gives them vary."""
    from torch.fx.node import map_arg

    places = {node: f"%{index}" for index, node in enumerate(graph.nodes)}
    return [f"{node.op} {node.target} {map_arg((node.args, dict(node.kwargs)), places.get)}" for node in places]


def _settings(module: Any) -> dict[str, str | None]:
    """The module's public attributes that have plain values, as text."""
    settings = {key: plain(value) for key, value in vars(module).items() if key[0] != "_" and key != "training"}
    return {key: text for key, text in settings.items() if text not in (None, "None", "[]")}
