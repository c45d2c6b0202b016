"""A module's digest."""

from __future__ import annotations

from typing import Any

from pytest_gpt.core.identity import arrays_digest, digest, plain, source_of
from pytest_gpt.data.signature import as_array


def fingerprint(module: Any) -> str:
    """Weights, structure, plain attributes and the source of every class that is not PyTorch's own.

    An export would say more, but takes seconds and changes with every release of the exporter.
    """
    weights = [
        arrays_digest({name: as_array(tensor, f"model: the weight {name}")})
        for name, tensor in (*module.named_parameters(), *module.named_buffers())
    ]
    parts = []
    sources: dict[type, str] = {}
    for name, part in module.named_modules():
        own = [kind for kind in type(part).__mro__[:-1] if not kind.__module__.startswith("torch.")]
        sources.update({kind: source_of(kind) for kind in own if kind not in sources})
        settings = {key: plain(value) for key, value in vars(part).items() if key[0] != "_" and key != "training"}
        # An attribute that starts empty and is filled by a call must not count, in either state.
        settings = {key: text for key, text in settings.items() if text not in (None, "None", "[]")}
        parts.append([name, type(part).__name__, settings if own else part.extra_repr()])
    return digest([weights, parts, list(sources.values())])
