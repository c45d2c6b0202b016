"""Where an engine loses its accuracy and its time."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class OperatorTime:
    """One operator of an engine, in one call, as its runtime's profiler saw it."""

    name: str
    """The same in every call, and no other operator's."""
    ms: float
    kind: str = ""
    """As in `FusedConv`."""
    nodes: tuple[str, ...] = ()
    """The model's nodes, tensors or modules that it stands for, the most telling first, if its name does not say."""
    precision: str = ""
    """As in `fp32` or `int8`."""
    shape: str = ""
    """The shape of its output, as in `8x64`."""


@dataclass(frozen=True)
class LayerLoss:
    """How much accuracy one layer costs."""

    name: str
    loss: float | None
    """The outputs' loss when only this layer is as in the engine. None if no number describes it, as with NaN."""
    metric: str
    limit: float | None = None
    """None where `metric` is not a tolerance's."""
    precision: str = ""
    searched_loss: float | None = None
    """The loss that the search measured for this layer, when it chose the route."""


@dataclass(frozen=True)
class Overflow:
    """The first tensor that is not finite in the engine. `low` and `high` are its range in the source model."""

    tensor: str
    layer: str
    fault: str
    low: float
    high: float
    precision: str
    limit: float


@dataclass(frozen=True)
class Remedy:
    """A route that was built, and passed the tolerance on every sample."""

    restored: list[str]
    """The layers that it keeps in fp32."""
    routes: dict[str, str]
    """By part, for those that change. A lone model is the part without a name."""
    loss: float
    limit: float


@dataclass(frozen=True)
class OperatorChange:
    """An operator's time in the engine and in the pinned one.

    Where the two run a layer with different operators, one row stands for all that they do not share there.
    """

    name: str
    layer: str
    ms: float
    pinned_ms: float | None
    """None if no pinned engine was profiled."""
    change: str = ""
    """What changed, in words. Empty if nothing did, within the noise."""
    worse: bool = False
    """Whether it changed, and is not clearly the faster for it."""

    @property
    def extra_ms(self) -> float:
        if self.pinned_ms is None:
            return 0.0
        return self.ms - self.pinned_ms


@dataclass(frozen=True)
class Explanation:
    """All that was found about the layers that lose accuracy and the operators that cost time."""

    about_accuracy: bool = False
    """Whether the guard failed on accuracy, so that the layers matter most."""
    layers: list[LayerLoss] = field(default_factory=list)
    """Worst first."""
    layers_on: str = ""
    """The samples or calls that they were measured on."""
    moved: bool = False
    """Whether `layers` compares today's model with the pinned engine, and not an engine with its own model."""
    overflow: Overflow | None = None
    remedy: Remedy | None = None
    operators: list[OperatorChange] = field(default_factory=list)
    """Those that changed for the worse come first. Then by the time over the pinned engine's, and by the time."""
    operators_at: str = ""
    """The shape or the calls that they were profiled at."""
    call_ms: float | None = None
    """The time of a whole call. It is measured without the profiler, as is `pinned_call_ms`."""
    pinned_call_ms: float | None = None
    explained: float | None = None
    """Where the engine is the slower: the share of the difference that the changed operators account for."""
    gaps: list[str] = field(default_factory=list)
    """What could not be told, and why."""
