"""The public class `Generate`. PyTorch and `transformers` are imported only once a guard uses it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pytest_gpt.core.identity import function_name, plain
from pytest_gpt.core.problem import Problem
from pytest_gpt.models.generation import layout

_FILE = "generate.json"


class Generate:
    """A ready `run=` for a `transformers` model. Its outputs are `logits`, `tokens` and, with a processor, `text`.

    Args:
        processor: A tokenizer or processor, or its name. With it, a sample may be a `prompt` or `audio`.
        keywords: Those of the model's `generate()`, such as `max_new_tokens`.
    """

    def __init__(self, processor: object = None, **keywords: Any) -> None:
        self.processor = processor
        self.keywords = keywords

    def __repr__(self) -> str:
        return f"Generate({', '.join(f'{name}={value!r}' for name, value in self.keywords.items())})"

    def __call__(self, engine: Any, sample: Mapping[str, Any]) -> dict[str, Any]:
        """The `tokens` and the `text` for one sample, from `trt_engine` or from what `load()` returns."""
        from pytest_gpt.workloads.generation import inputs, runs

        try:
            tensors = inputs.of_sample(sample, "the sample", engine.model, engine.processor)
        except Problem as problem:
            raise ValueError(" ".join([f"{problem.headline}.", *(step.text for step in problem.steps)])) from None
        return runs.free(engine.model, engine.processor, tensors, self.keywords)

    def save(self, folder: Path) -> None:
        """Write the keywords beside a layout, so that a pin notices a change. Of an object, only what is plain."""
        stored: dict[str, dict[str, object]] = {"keywords": {}, "objects": {}}
        for name, value in self.keywords.items():
            if plain(value) is not None and _is_json(value):
                stored["keywords"][name] = value
            else:
                stored["objects"][name] = _described(value)
        (folder / _FILE).write_text(json.dumps(stored, indent=1, sort_keys=True) + "\n", "utf-8")

    @classmethod
    def saved_in(cls, assets: Path) -> Generate | None:
        """As its guard had it. None if the assets are not a `Generate` guard's, or it was given objects."""
        folder = layout.folder_in(assets)
        if folder is None:
            return None
        stored = json.loads((folder / _FILE).read_bytes())
        if stored["objects"]:
            return None
        processor = folder / layout.PROCESSOR
        return cls(processor if processor.is_dir() else None, **stored["keywords"])


def _is_json(value: object) -> bool:
    try:
        json.dumps(value, sort_keys=True)
    except (TypeError, ValueError):
        return False
    return True


def _described(value: Any) -> object:
    if isinstance(value, list | tuple):
        return list(map(_described, value))
    settings = {name: plain(item) for name, item in getattr(value, "__dict__", {}).items()}
    settings.pop("transformers_version", None)
    return plain(value) or [function_name(value), settings]
