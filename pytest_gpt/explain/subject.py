"""What is to be explained."""

from __future__ import annotations

from dataclasses import dataclass, field

from pytest_gpt.core.engine import Engine
from pytest_gpt.core.routes import KnobValues, precisions, within
from pytest_gpt.limits.figures import Figures
from pytest_gpt.measure.bench import Bench
from pytest_gpt.models.source import ONNX, Graph
from pytest_gpt.worker.client import Worker

PRECISION = "-precision"


class CannotTell(Exception):
    """A part of the explanation cannot be given. The text says why."""


@dataclass(frozen=True, kw_only=True)
class Subject:
    """An engine or a model that a guard has judged, with what it was compared with."""

    bench: Bench
    figures: Figures
    """The gates' figures, which name the worst samples and the slowest shape."""
    route: KnobValues
    engine: Engine | None
    """None where the model `moved`, and for a search's nearest miss, whose engine is gone."""
    moved: bool = False
    """Whether it is today's model that is explained, because its outputs moved from the pinned ones."""
    supplied: frozenset[str] = frozenset()
    """The parts that the user built."""
    is_inaccurate: bool = False
    pinned: Engine | None = None
    pinned_worker: Worker | None = None
    """Where the pinned engine runs, if not beside the other."""
    searched_shares: dict[str, float] = field(default_factory=dict)
    """By a layer's knob: the share of the tolerance that it took alone, in the search behind the route."""

    def graph(self, part: str) -> Graph | None:
        """What the part's engine is built from, or would be."""
        workload = self.bench.workload
        model = workload.parts[part].variant(within(part, self.route))
        if not workload.format(model):
            return None
        return workload.graph(part, model)

    def is_built_here(self, part: str) -> bool:
        """Whether the part's engine was built from the route, which then says how it differs from the model."""
        return not self.moved and part not in self.supplied

    def other_version(self, part: str) -> Engine | None:
        """The file that the model is compared with, where no route says how it differs."""
        engine = self.pinned if self.moved else self.engine
        if engine is None or self.is_built_here(part):
            return None
        return engine.split().get(part)

    def why_no_layers(self, part: str) -> str | None:
        """Why the part's layers cannot be ranked, or None if they can.

        It builds nothing, so that a failure can offer an explanation only where there is one.
        """
        workload = self.bench.workload
        backend = self.bench.worker.describe()
        route = within(part, self.route)
        format = workload.format(workload.parts[part].variant(route))
        if self.is_built_here(part):
            asked, _ = precisions(route, workload.parts[part].groups)
            if set(asked.values()) <= {"fp32"}:
                return "the route lowers no layer's precision"
            if format != ONNX or not backend.by_layer:
                return f"{backend.name} cannot give each layer of an ONNX graph a precision of its own"
            return None
        if format != ONNX:
            return "there is no ONNX form of model= to compare with"
        other = self.other_version(part)
        if other is None or other.paths[0].suffix != f".{ONNX}":
            which = "the pinned engine" if self.moved else "the engine"
            return f"{which} is no ONNX graph, so it shows only its outputs"
        return None
