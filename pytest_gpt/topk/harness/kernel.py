"""A user's kernel: what its signature takes, what it returned, and what it raised."""

from __future__ import annotations

import inspect
import signal
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pytest_gpt.core.problem import reason
from pytest_gpt.topk.cases.plan import ARGUMENTS
from pytest_gpt.topk.oracle.arrays import Array, as_array
from pytest_gpt.topk.oracle.rules import WrongAnswer

_REFUSALS = (ValueError, TypeError, NotImplementedError, AssertionError, RuntimeError)


class Kernel:
    def __init__(self, function: Callable[..., Any], role: str = "kernel", timeout: float | None = None) -> None:
        """A launch that outlasts `timeout` ends this process."""
        if not callable(function):
            raise TypeError(f"The {role} must be a function of (scores, k), not {type(function).__name__}.")
        self.function, self._timeout = function, timeout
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

    def check_output(self, output: str) -> None:
        if output == "mask" and (clash := self.requires & {"out"} or self.takes & {"page_table"}):
            raise TypeError(f'{self.name} takes {clash.pop()}, which is for indices, and output="mask". Leave it out.')

    @contextmanager
    def running(self, extra_seconds: float = 0) -> Iterator[None]:
        """Around a call, or a wait for one. The timer's signal has no handler, so native code cannot hold it up."""
        if self._timeout:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.setitimer(signal.ITIMER_REAL, self._timeout + extra_seconds)
        try:
            with blamed():
                yield
        finally:
            if self._timeout:
                signal.setitimer(signal.ITIMER_REAL, 0)


def _forward(function: Any) -> Any:
    """A PyTorch module hides its signature behind `__call__`."""
    return function.forward if hasattr(function, "register_forward_hook") else function


def unpack(result: Any, out: Array | None) -> tuple[Any, Any]:
    """The values, or None, and the indices."""
    if isinstance(result, tuple | list) and len(result) == 2:
        is_array = hasattr(result[1], "shape") or hasattr(result[1], "__dlpack__")
        if is_array and (isinstance(result, tuple) or as_array(result[1]).ndim == 2):
            return result[0], result[1]
    return None, out if result is None else result


@contextmanager
def blamed() -> Iterator[None]:
    """A kernel that raises has failed. With an error of the kinds that checks raise, it has refused its input."""
    try:
        yield
    except Exception as error:
        package = Path(__file__).parents[2]
        frames = [f for f in traceback.extract_tb(error.__traceback__) if package not in Path(f.filename).parents]
        own = [frame for frame in frames if "site-packages" not in frame.filename] or frames
        place = f" (at {own[-1].filename}:{own[-1].lineno})" if own else ""
        rule = "refused" if isinstance(error, _REFUSALS) else f"raised {type(error).__name__}"
        raise WrongAnswer(f"raised {reason(error, 400)}{place}", rule) from None
