"""The switches of NumPy and PyTorch that change what a kernel does, and that no attribute of a module shows."""

from __future__ import annotations

import importlib
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

_OF_TORCH = {
    "are_deterministic_algorithms_enabled": "use_deterministic_algorithms",
    "get_default_dtype": "set_default_dtype",
    "get_num_threads": "set_num_threads",
    "is_grad_enabled": "set_grad_enabled",
}
"""Each getter, and its setter."""


@dataclass(frozen=True)
class Switches:
    numpy_errors: Any
    torch: dict[str, Any]
    only_warns: bool = False
    """Whether PyTorch runs an operation that has no deterministic form."""

    @classmethod
    def current(cls, with_torch: bool) -> Switches:
        if not with_torch:
            return cls(np.geterr(), {})
        torch = sys.modules["torch"]
        values = {getter: getattr(torch, getter)() for getter in _OF_TORCH}
        return cls(np.geterr(), values, torch.is_deterministic_algorithms_warn_only_enabled())

    def apply(self) -> None:
        np.seterr(**self.numpy_errors)
        for getter, value in self.torch.items():
            torch = importlib.import_module("torch")
            if getattr(torch, getter)() != value:
                getattr(torch, _OF_TORCH[getter])(value)
        if self.only_warns:
            torch.use_deterministic_algorithms(torch.are_deterministic_algorithms_enabled(), warn_only=True)
