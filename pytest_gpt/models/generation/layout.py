"""What the engines of a `Generate` guard take and give. A pin and its export hold this among their assets."""

from __future__ import annotations

import functools
import json
from collections.abc import Container
from dataclasses import asdict, dataclass
from pathlib import Path

FORMAT = 1
FOLDER = "transformers"
"""In the folder of assets."""
PROCESSOR = "processor"
"""The folder of the tokenizer or processor, in `FOLDER`."""
_FILE = "layout.json"

CROSS, DECODER, ENCODER = PARTS = ["cross", "decoder", "encoder"]
"""The parts of an encoder-decoder. `cross` turns the encoder's output into the cache of the cross-attention."""

CHUNK = 256
"""A prompt goes in so many tokens at a time. That bounds memory, and spares half the attention of a long one."""


@dataclass(frozen=True)
class Layout:
    model_class: str
    processor_class: str
    """Empty if there is no processor."""
    cache: dict[str, list[int]]
    """The heads and the width of each of the decoder's caches, by the name of its input, such as `cache_0_keys`."""
    cross_cache: dict[str, list[int]]
    positions: str
    """How the model numbers tokens that have no positions: "in order" or "by mask". Empty if the engine takes none."""
    encoder_input: str
    """Empty for a model that has no encoder."""
    encoder_time_axis: int | None
    """The axis of that input that can have any length, and so needs a mask. None if all inputs are of one size."""
    most_rows: int | None
    most_tokens: int | None
    """For the decoder: the prompt and the new ones together."""
    most_encoder_tokens: int | None
    rows_at_once: int | None
    """For a runtime that builds for a range of shapes."""

    @property
    def decoder(self) -> str:
        """The name of that part."""
        return DECODER if self.encoder_input else ""

    @property
    def parts(self) -> list[str]:
        return PARTS if self.encoder_input else [""]

    def write(self, folder: Path) -> None:
        (folder / _FILE).write_text(json.dumps({"format": FORMAT, **asdict(self)}, indent=1) + "\n", "utf-8")

    @classmethod
    def read(cls, folder: Path) -> Layout:
        stored = json.loads((folder / _FILE).read_bytes())
        if stored.pop("format") > FORMAT:
            raise ValueError("The engine is from a newer pytest-gpt. Upgrade pytest-gpt.")
        return cls(**stored)


def folder_in(assets: Path | None) -> Path | None:
    """Where these assets have a layout. None if they are not those of a `Generate` guard."""
    if assets and (assets / FOLDER / _FILE).is_file():
        return assets / FOLDER
    return None


def is_among(asset_names: Container[str]) -> bool:
    return f"{FOLDER}/{_FILE}" in asset_names


@functools.cache
def cache_names(kind: str, layer: int) -> tuple[str, str]:
    """The inputs with one layer's keys and values. `kind` is "cache" or "cross"."""
    return f"{kind}_{layer}_keys", f"{kind}_{layer}_values"


def cached_layers(names: dict[str, list[int]]) -> list[int]:
    """The layers that these caches belong to. One that reads another layer's cache has none of its own."""
    return sorted({int(name.split("_")[1]) for name in names})
