"""What a backend says about serving one of its engines in Triton Inference Server."""

from __future__ import annotations

from dataclasses import dataclass, field

from pytest_gpt.data.signature import Signature


@dataclass(frozen=True)
class TritonForm:
    """Either the settings of one of Triton's native backends, or the `obstacle` to using one."""

    backend: str = ""
    """Triton's name for the native backend."""
    obstacle: str = ""
    """Why the engine must run through `load()`, as a clause for the user."""
    parameters: dict[str, str] = field(default_factory=dict)
    optimization: str = ""
    """The content of the config's `optimization`, in protobuf's text format."""
    on_gpu: bool = False
    takes_any_batch: bool = True
    """Whether the native backend runs batches of any size up to `max_batch_size`."""
    signature: Signature | None = None
    """The inputs and outputs as the runtime states them, if it was asked."""
    keeps_state: bool = False
    """Whether the engine remembers earlier calls."""
