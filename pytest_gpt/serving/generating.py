"""`engine.model` and `engine.processor`. Only these import PyTorch and `transformers`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from pytest_gpt.models.generation import layout


class Generating:
    """For anything that stands for the engines of a guard, and has their assets."""

    @property
    def assets(self) -> Path | None:
        raise NotImplementedError

    def _engines(self, names: list[str]) -> Mapping[str, Callable[..., Mapping[str, Any]]]:
        """Those of the named parts."""
        raise NotImplementedError

    @cached_property
    def model(self) -> Any:
        """A `transformers` model without weights, whose `forward` is the engine. It is for a guard with `Generate`."""
        folder = self._folder("model")
        from pytest_gpt.models.generation.front import Front

        return Front(folder, self._engines(layout.Layout.read(folder).parts)).model

    @cached_property
    def processor(self) -> Any:
        """The tokenizer or processor that `Generate` was given, or None."""
        folder = self._folder("processor")
        from pytest_gpt.models.generation.front import processor_in

        return processor_in(folder)

    def _folder(self, wanted: str) -> Path:
        folder = layout.folder_in(self.assets)
        if folder is None:
            raise AttributeError(f"This engine has no {wanted}, since its guard has no run=Generate(...).")
        return folder
