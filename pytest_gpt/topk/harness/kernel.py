"""A user's kernel: what its signature takes, what it returned, and what it raised."""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pytest_gpt.core.problem import reason
from pytest_gpt.topk.cases.plan import ARGUMENTS
from pytest_gpt.topk.oracle.arrays import Array
from pytest_gpt.topk.oracle.rules import WrongAnswer


class Kernel:
    def __init__(self, function: Callable[..., Any], role: str = "kernel") -> None:
        if not callable(function):
            raise TypeError(f"The {role} must be a function of (scores, k), not {type(function).__name__}.")
        self.function = function
        name = getattr(function, "__name__", "")
        self.name = name if name.isidentifier() else role
        self.takes: set[str] = set()
        self.requires: set[str] = set()
        try:
            signature = inspect.signature(_forward(function))
        except (TypeError, ValueError):  # A native function, such as torch.topk.
            return
        self.takes = set(ARGUMENTS) & set(signature.parameters)
        self.requires = {name for name in self.takes if signature.parameters[name].default is inspect.Parameter.empty}
        try:
            signature.bind("scores", "k", **dict.fromkeys(self.takes))
        except TypeError as error:
            raise TypeError(
                f"The {role} {self.name}{signature} cannot be called as {role}(scores, k): {error}. "
                f"It may also take {', '.join(ARGUMENTS)} by keyword. Wrap it in a function that does."
            ) from None

    def lacks(self, needs: tuple[str, ...]) -> str | None:
        return next((name for name in needs if name not in self.takes), None)


def _forward(function: Any) -> Any:
    """A PyTorch module hides its signature behind `__call__`."""
    return function.forward if hasattr(function, "register_forward_hook") else function


def unpack(result: Any, out: Array | None) -> tuple[Any, Any]:
    """The values, or None, and the indices."""
    is_pair = isinstance(result, tuple | list) and len(result) == 2 and hasattr(result[1], "shape")
    if is_pair and (isinstance(result, tuple) or len(result[1].shape) == 2):
        return result[0], result[1]
    return None, out if result is None else result


@contextmanager
def blamed() -> Iterator[None]:
    """A kernel that raises has failed."""
    try:
        yield
    except Exception as error:
        package = Path(__file__).parents[2]
        frames = [f for f in traceback.extract_tb(error.__traceback__) if package not in Path(f.filename).parents]
        own = [frame for frame in frames if "site-packages" not in frame.filename] or frames
        place = f" (at {own[-1].filename}:{own[-1].lineno})" if own else ""
        raise WrongAnswer(f"raised {reason(error, 400)}{place}", f"raised {type(error).__name__}") from None
