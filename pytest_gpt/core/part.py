"""`Part`: one of the models of a guard with `parts=`."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass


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
