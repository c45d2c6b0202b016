"""The `routes=` keyword in each of its forms, and its check against a backend's knobs."""

from __future__ import annotations

import difflib
import os
from collections.abc import Collection, Mapping

from pytest_gpt.backends import registry
from pytest_gpt.core import files, routes
from pytest_gpt.core.platform import Platform
from pytest_gpt.core.problem import Problem, nearest
from pytest_gpt.core.routes import Knob, RouteTerm
from pytest_gpt.data.paths import Paths
from pytest_gpt.models import layers


def declared_terms(
    declared: object, backend: str, paths: Paths, groups: Collection[str]
) -> tuple[bool, list[RouteTerm]]:
    """Whether the expression starts with `auto`, and its terms."""
    if isinstance(declared, Mapping):
        declared = _for_backend(declared, backend)
    if declared is None:
        return False, []
    names_a_file = (
        isinstance(declared, str)
        and "=" not in declared
        and declared != "auto"
        and os.path.isfile(paths.resolve(declared))
    )
    if isinstance(declared, os.PathLike) or names_a_file:
        path = paths.resolve(str(declared))
        files.require_file(path, paths.shown(path), "routes")
        declared = files.text_of(path)
    if not isinstance(declared, str):
        raise Problem(f"routes: {declared!r} is not an expression", 'Write routes="-precision=[fp32|int8]".')
    first, *rest = declared.split(maxsplit=1) or [""]
    if first != "auto":
        return False, routes.parse(declared)
    terms = routes.parse(rest[0]) if rest else []
    precisions, _ = routes.precisions({term.knob: term.values[0] for term in terms}, groups)
    for term in terms:
        takes_its_job = term.knob in precisions and not (term.knob == "-precision" and term.variable)
        if takes_its_job or (term.knob == "-model" and term.variable):
            raise Problem(
                f"routes: auto cannot be combined with {term}",
                "Remove it. To limit the precisions that auto tries, list them, as in auto -precision=[fp32|fp16].",
            )
    return True, terms


def with_layers(terms: list[RouteTerm], knobs: Mapping[str, Knob]) -> dict[str, Knob]:
    """The knobs, with one for each layer that the terms name."""
    return {**knobs, **{term.knob: knobs["-precision"] for term in terms if term.knob.startswith(layers.PREFIX)}}


def check_terms(terms: list[RouteTerm], knobs: Mapping[str, Knob], platform: Platform, by_layer: bool) -> None:
    """Refuse a knob that would be ignored, with the most telling cause."""
    if by_layer:
        knobs = with_layers(terms, knobs)
    for term in terms:
        if term.knob not in knobs:
            _refuse(term.knob, knobs, platform, by_layer)
    routes.check(terms, knobs, platform.backend)


def _refuse(knob: str, knobs: Mapping[str, Knob], platform: Platform, by_layer: bool) -> None:
    family, colon, name = knob.partition(":")
    backend = platform.backend
    if family == "-precision" and colon and not by_layer:
        raise routes.BadRoute(f"{backend} has no precision for a group or a layer, as in {knob}", "Remove that knob.")
    if family == "-precision" and colon:
        groups = [known.partition(":")[2] for known in knobs if ":" in known and knobs[known] is knobs["-precision"]]
        advice = f'Declare it, as in groups={{"{name}": "*{name}*"}}.'
        if groups:
            advice = nearest(name, groups)
        raise routes.BadRoute(f'{knob} names the group "{name}", which groups= does not declare', advice)
    automatic = registry.automatic()
    owners = {f"-{other}": other for other in registry.names()}
    for other, kind in automatic.items():
        owners |= dict.fromkeys(kind.knob_families, other)
    owner = owners.get(family, backend)
    if owner != backend:
        raise routes.BadRoute(
            f"{backend} has no knob {knob}; that belongs to {owner}",
            f'Give each backend its own expression, as in routes={{"{owner}": ..., "{backend}": ...}}.',
        )
    if backend in automatic and not colon and not any(known.native for known in knobs.values()):
        raise routes.BadRoute(
            f"{platform.runtime} has no knob {knob}, and no database of build routes to look it up in",
            *(kind.native_knobs_advice for kind in automatic.values() if kind.native_knobs_advice),
            nearest(knob, knobs),
        )


def _for_backend(declared: Mapping[object, object], backend: str) -> object:
    """A key that is nothing like a known name may be a backend that only another machine has."""
    known = registry.names()
    for name in declared:
        mistyped = backend not in declared or difflib.get_close_matches(str(name).lower(), known, cutoff=0.8)
        if name not in known and mistyped:
            raise Problem(f"routes: a dict is by backend, and there is no backend {name!r}", nearest(str(name), known))
    if backend not in declared:
        raise Problem(
            f"routes: the dict has no entry for {backend}",
            f'Add one. With "{backend}": None, the default route alone is guarded there.',
        )
    return declared[backend]
