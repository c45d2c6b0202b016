"""What one guard declares."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, fields, replace

from pytest_gpt.core.engine import refuse_reserved
from pytest_gpt.core.problem import Problem, nearest
from pytest_gpt.core.routes import PART_NAME

_RUN = "Write run=my_loop, where my_loop(engine, sample) returns a dict of what is judged."


@dataclass(frozen=True)
class Declaration:
    """The keywords of the marker or of `tune`, as the user gave them."""

    model: object = None
    parts: object = None
    run: object = None
    data: object = None
    holdout: object = None
    tolerance: object = None
    latency: object = None
    throughput: object = None
    determinism: object = None
    routes: object = None
    engine: object = None
    search: object = None
    groups: object = None
    shapes: object = None
    backend: object = None
    plugins: object = None
    max_engine_mb: object = None
    max_memory_mb: object = None
    max_load_ms: object = None

    @classmethod
    def of(cls, keywords: Mapping[str, object]) -> Declaration:
        known = [field.name for field in fields(cls)]
        for keyword in keywords:
            if keyword not in known:
                raise Problem(f"trt_tune has no keyword {keyword}", nearest(keyword, known))
        declared = cls(**keywords)
        if declared.run is not None and not callable(declared.run):
            raise Problem(f"run: {repr(declared.run)[:60]} is not a function", _RUN)
        return declared

    def by_part(self) -> dict[str, Part]:
        """In the order of their names. A lone model is the part without a name."""
        if self.parts is None:
            lone = Part(self.model, routes=self.routes, groups=self.groups, shapes=self.shapes, engine=self.engine)
            return {"": _checked(lone, "")}
        self._check_parts()
        assert isinstance(self.parts, Mapping)
        parts = {name: value if isinstance(value, Part) else Part(value) for name, value in sorted(self.parts.items())}
        return {
            name: replace(part, routes=self._routes_of(name))
            if part.routes is part.engine is None
            else _checked(part, name)
            for name, part in parts.items()
        }

    def _routes_of(self, part: str) -> object:
        """A knob with a part's name before it, as in a reported route, is for that part alone."""
        if not (isinstance(self.routes, str) and isinstance(self.parts, Mapping)):
            return self.routes
        named = re.compile(rf"(?<!\S)({'|'.join(self.parts)}):(-(?:[^\s\[]|\[[^\]]*\])+)")
        own = named.sub(lambda found: found[2] if found[1] == part else "", self.routes)
        return own if own.strip() or own == self.routes else None

    def _check_parts(self) -> None:
        if not isinstance(self.parts, Mapping) or not self.parts:
            raise Problem("parts: not a dict of models by name", 'Write parts={"encoder": ..., "decoder": ...}.')
        for name in self.parts:
            if not (isinstance(name, str) and re.fullmatch(PART_NAME, name)):
                raise Problem(f"parts: {name!r} cannot name a part", "Use up to 64 ASCII letters, digits, _ and -.")
        refuse_reserved(self.parts)
        if len({name.lower() for name in self.parts}) < len(self.parts):
            raise Problem("parts: two names differ only in letter case", "Each becomes a folder, so rename one.")
        if self.model is not None:
            raise Problem("model= and parts= cannot be combined", "Give the model as one of the parts.")
        for keyword in ("groups", "shapes", "engine"):
            if getattr(self, keyword) is not None:
                raise Problem(f"with parts=, {keyword}= belongs to one part", f"Write Part(model, {keyword}=...).")
        if self.run is None:
            raise Problem("parts= needs run=, the function that calls them", _RUN.replace("engine,", "engines,"))


def _checked(part: Part, name: str) -> Part:
    if part.engine is not None and part.routes is not None:
        raise Problem(
            (f'part "{name}": ' if name else "")
            + "engine= and routes= cannot be combined: an engine that you built has no routes to search",
            "Remove routes= to guard your engine, or engine= to have one tuned.",
        )
    return part


@dataclass(frozen=True)
class Part:
    """A model in `parts=` that has keywords of its own.

    Args:
        model: As the guard's `model=`.
        routes: For this part, in place of the guard's `routes=`.
        groups: Names for sets of this part's nodes.
        shapes: The shapes to build for, where the recorded calls are not all that will be served.
        engine: An engine that you built for this part. It is then not searched.
    """

    model: object
    _: KW_ONLY
    routes: object = None
    groups: object = None
    shapes: object = None
    engine: object = None
