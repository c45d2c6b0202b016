"""What is to be explained."""

from __future__ import annotations

from dataclasses import dataclass, field

from pytest_gpt.core.engine import Engine
from pytest_gpt.core.routes import Route, precisions, within
from pytest_gpt.limits.figures import Figures
from pytest_gpt.measure.bench import Bench
from pytest_gpt.models.source import ONNX, Graph
from pytest_gpt.worker.client import Worker
from pytest_gpt.workloads.references import References

PRECISION = "-precision"


class CannotTell(Exception):
    """The text says why."""


@dataclass(frozen=True, kw_only=True)
class Subject:
    bench: Bench
    figures: Figures
    """They name the worst samples and the slowest shape."""
    route: Route
    engine: Engine | None
    """None where the model `moved`, and for a search's nearest miss, whose engine is gone."""
    moved: bool = False
    supplied: frozenset[str] = frozenset()
    """The parts that the user built."""
    failed_against: References | None = None
    """Set if the engine is inaccurate."""
    pinned: Engine | None = None
    pinned_worker: Worker | None = None
    """Where the pinned engine runs, if not beside the other."""
    searched_shares: dict[str, float] = field(default_factory=dict)
    """By a layer's knob: the share of the tolerance that it took alone, in the search behind the route."""

    def graph(self, part: str) -> Graph | None:
        """What the part's engine is built from, or would be."""
        workload = self.bench.workload
        model = workload.parts[part].variant(within(part, self.route))
        return workload.graph(part, model) if workload.format(model) else None

    def is_built_here(self, part: str) -> bool:
        return not self.moved and part not in self.supplied

    def other_version(self, part: str) -> Engine | None:
        """The file that the model is compared with, where no route says how it differs."""
        engine = self.pinned if self.moved else self.engine
        return engine.split().get(part) if engine and not self.is_built_here(part) else None

    def why_no_layers(self, part: str) -> str | None:
        """This costs nothing, so that a failure can offer an explanation only where there is one."""
        workload, backend, route = self.bench.workload, self.bench.worker.describe(), within(part, self.route)
        format, other = workload.format(workload.parts[part].variant(route)), self.other_version(part)
        if self.is_built_here(part):
            asked, _ = precisions(route, workload.parts[part].groups)
            if set(asked.values()) <= {"fp32"}:
                return "the route lowers no layer's precision"
            if format != ONNX or not backend.by_layer:
                return f"{backend.name} cannot give each layer of an ONNX graph a precision of its own"
        elif format != ONNX:
            return "there is no ONNX form of model= to compare with"
        elif not (other and other.files[0].suffix == f".{ONNX}"):
            return f"the {'pinned ' if self.moved else ''}engine is no ONNX graph, so it shows only its outputs"
        return None
