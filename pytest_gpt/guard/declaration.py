"""What one guard declares."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path

from pytest_gpt.core import keywords
from pytest_gpt.core.engine import refuse_reserved
from pytest_gpt.core.problem import Problem, listing, nearest
from pytest_gpt.core.routes import PART_NAME
from pytest_gpt.models.variants import generative_steps
from pytest_gpt.workloads.generation.generate import Generate

_RUN = "Write run=my_loop, where my_loop(engine, sample) returns a dict of what is judged."


@dataclass(frozen=True)
class Declaration:
    """The keywords of the marker or of `tune`, as the user gave them. Each limit reads its own."""

    keywords: Mapping[str, object]

    @classmethod
    def of(cls, given: Mapping[str, object]) -> Declaration:
        for keyword in given:
            if keyword not in keywords.NAMES:
                raise Problem(f"trt_tune has no keyword {keyword}", nearest(keyword, keywords.NAMES))
        run = given.get("run")
        if run is not None and not callable(run):
            raise Problem(f"run: {repr(run)[:60]} is not a function", _RUN)
        return cls(given)

    def __getitem__(self, keyword: str) -> object:
        """None for a keyword that was not given."""
        return self.keywords.get(keyword)

    def by_part(self, scratch: Path | None = None) -> dict[str, Part]:
        """In the order of their names. A lone model is the part without a name.

        Given a folder to work in, this also loads the model of a `Generate`, and splits it.
        """
        if scratch and isinstance(self["run"], Generate):
            return self._split_for_generation(scratch)
        if self["parts"] is None:
            lone = Part(
                self["model"],
                routes=self["routes"],
                groups=self["groups"],
                shapes=self["shapes"],
                engine=self["engine"],
            )
            _refuse_engine_with_routes(lone, "")
            return {"": lone}
        declared, parts = self._checked_parts(), {}
        for name, value in sorted(declared.items()):
            part = value if isinstance(value, Part) else Part(value)
            _refuse_engine_with_routes(part, f'part "{name}": ')
            if part.routes is None and part.engine is None:
                part = replace(part, routes=_routes_of(name, self["routes"], declared))
            parts[name] = part
        return parts

    def _split_for_generation(self, scratch: Path) -> dict[str, Part]:
        """`parts=` can give an encoder-decoder's parts keywords of their own. They all have one model."""
        declared = self.by_part()
        given = next(iter(declared.values())).model
        if any(part.model is not given or part.shapes for name, part in declared.items() if name):
            raise Problem("parts: with Generate, all parts have the same model, and none has shapes=", "Give model=.")
        steps = generative_steps(given, scratch)
        if "" in declared and "" not in steps:
            whole = declared[""]
            if whole.groups or whole.engine:
                raise Problem(
                    "groups= and engine= belong to one part, and an encoder-decoder has three",
                    f"Write parts=, with Part(model, ...) for each of {listing(list(steps))}.",
                )
            declared = {name: replace(whole, routes=_routes_of(name, whole.routes, steps)) for name in steps}
        if declared.keys() != steps.keys():
            advice = "Give model=." if "" in steps else f"Its parts are {listing(list(steps))}."
            raise Problem(f"parts: Generate does not split this model into {listing(list(declared))}", advice)
        return {name: replace(part, model=steps[name]) for name, part in declared.items()}

    def _checked_parts(self) -> Mapping[str, object]:
        parts = self["parts"]
        if not isinstance(parts, Mapping) or not parts:
            raise Problem("parts: not a dict of models by name", 'Write parts={"encoder": ..., "decoder": ...}.')
        for name in parts:
            if not (isinstance(name, str) and re.fullmatch(PART_NAME, name)):
                raise Problem(f"parts: {name!r} cannot name a part", "Use up to 64 ASCII letters, digits, _ and -.")
        refuse_reserved(parts)
        if len({name.lower() for name in parts}) < len(parts):
            raise Problem("parts: two names differ only in letter case", "Each becomes a folder, so rename one.")
        if self["model"] is not None:
            raise Problem("model= and parts= cannot be combined", "Give the model as one of the parts.")
        for keyword in ("groups", "shapes", "engine"):
            is_for_all = keyword == "shapes" and isinstance(self["run"], Generate)
            if self[keyword] is not None and not is_for_all:
                raise Problem(f"with parts=, {keyword}= belongs to one part", f"Write Part(model, {keyword}=...).")
        if self["run"] is None:
            raise Problem("parts= needs run=, the function that calls them", _RUN.replace("engine,", "engines,"))
        return parts


def _routes_of(part: str, routes: object, parts: Iterable[str]) -> object:
    """The guard's `routes=` for one part. A knob with a part's name before it is for that part alone."""
    if not isinstance(routes, str):
        return routes
    named = re.compile(rf"(?<!\S)({'|'.join(parts)}):(-(?:[^\s\[]|\[[^\]]*\])+)")
    own = named.sub(lambda found: found[2] if found[1] == part else "", routes)
    if own != routes and not own.strip():  # Every knob was another part's.
        return None
    return own


def _refuse_engine_with_routes(part: Part, where: str) -> None:
    if part.engine is not None and part.routes is not None:
        raise Problem(
            f"{where}engine= and routes= cannot be combined: an engine that you built has no routes to search",
            "Remove routes= to guard your engine, or engine= to have one tuned.",
        )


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
