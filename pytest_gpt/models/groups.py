"""The `groups=` keyword: names for sets of graph nodes."""

from __future__ import annotations

import difflib
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

from pytest_gpt.core.problem import Problem, listing
from pytest_gpt.models.source import Graph

Groups = dict[str, list[str]]


def declared_groups(declared: object) -> Groups:
    """Check the form of `groups=`, and return each group's globs."""
    form = (
        'Write groups={"ffn": "*/intermediate/*"}, with a glob or a list of globs over the names of nodes or modules.'
    )
    if declared is None:
        return {}
    if not isinstance(declared, Mapping):
        raise Problem("groups: not a dict by group name", form)
    groups = {}
    for name, globs in declared.items():
        if not isinstance(name, str) or not re.fullmatch(r"[^\s\[\]|=@]+", name):
            raise Problem(
                f"groups: {name!r} cannot name a group in a route", 'Use text without spaces or any of "[]|=@".'
            )
        if isinstance(globs, str):
            globs = [globs]
        if not isinstance(globs, list | tuple | set) or not globs or not all(isinstance(glob, str) for glob in globs):
            raise Problem(f'groups: "{name}" has {globs!r}, which is no glob', form)
        groups[name] = sorted(globs)
    return groups


def members(globs: Iterable[str], node_names: Iterable[str]) -> list[str]:
    """The names that any of the globs matches. A glob also matches the node of exactly that name, brackets and all."""
    patterns = list(globs)
    return [name for name in node_names if name and any(name == glob or fnmatchcase(name, glob) for glob in patterns)]


def nodes_by_group(groups: Groups, graph: Graph) -> dict[str, list[str]]:
    """The names of each group's nodes. A node that no group has by its name may join one by its alias."""
    found = {group: members(globs, graph.node_names) for group, globs in groups.items()}
    taken = set(itertools.chain.from_iterable(found.values()))
    name_of = {alias: name for name, alias in graph.aliases.items() if name not in taken}
    for group, globs in groups.items():
        found[group] += [name_of[alias] for alias in members(globs, name_of)]
    return found


def check_groups(groups: Groups, graphs: Sequence[Graph]) -> None:
    """Every glob must match a node in one of the graphs, and no node may be in two groups."""
    names = []
    for graph in graphs:
        names += [name for name in (*graph.node_names, *graph.aliases.values()) if name]
    of_modules = all(graph.of_modules for graph in graphs)
    for group, globs in groups.items():
        for glob in globs:
            if not members([glob], names):
                raise _matches_nothing(group, glob, names, of_modules)

    matched: dict[str, set[str]] = {group: set() for group in groups}
    for graph in graphs:
        for group, nodes in nodes_by_group(groups, graph).items():
            matched[group].update(nodes)
    noun = "module" if of_modules else "node"
    for one, other in itertools.combinations(groups, 2):
        shared = sorted(matched[one] & matched[other])
        if shared:
            raise Problem(
                f'groups: "{one}" and "{other}" share the {noun} {shared[0]}',
                f"Narrow the globs, so that each {noun} has one precision.",
                details=[("shared", listing(shared))],
            )


def _matches_nothing(group: str, glob: str, names: list[str], of_modules: bool) -> Problem:
    if not names and of_modules:
        return Problem(
            f'groups: "{group}" matches no module, since the model has none inside it',
            "Set -precision for the whole model, or split it into modules.",
        )
    if not names:
        return Problem(
            f'groups: "{group}" matches no node, since the nodes of this graph have no names',
            "Name the nodes, or export the model again with an exporter that does.",
        )
    if of_modules:
        noun = "module"
        whole = "name from named_modules()"
    else:
        noun = "node"
        whole = "ONNX node name, and that is not a PyTorch module name"
    closest = difflib.get_close_matches(glob, names, n=6, cutoff=0)
    return Problem(
        f'groups: "{group}" matches no {noun} with the glob {glob}',
        f"A glob must match a whole {whole}. Try *part*.",
        details=[(f"{noun}s", f"{listing(closest)} ({len(names)} in all)")],
    )
