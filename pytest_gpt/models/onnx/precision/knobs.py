"""The knobs that choose a precision and the quantiser's recipe."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from pytest_gpt.core.routes import REST, Knob, KnobValues

BLOCK_BITS = {"block8": 8, "int4": 4}
"""The precisions whose weights have a scale for each small block."""
QUANTISED = ("int8", "fp8", "int4", "block8")
STATIC = "-int8:mode", "static"

FUSED = "-graph:fused"
FUSED_OPERATORS = ("Attention", "RMSNormalization", "RotaryEmbedding")
IN_PLACE = "-graph:cache_in_place"
IN_PLACE_KEY = "pytest_gpt.cache_in_place"
"""Under this key, the metadata of such a graph says how to call it."""
TIED = "-graph:tied_embedding"

PRECISION = {
    "-precision": Knob(
        "fp32", ("fp32", "fp16", "bf16", *QUANTISED), "The precision of the graph. fp32 leaves it as it is."
    ),
    REST: Knob(
        "fp32",
        ("fp32", "fp16", "bf16"),
        "The type of what a quantised route leaves in floating point.",
        promising=("fp32",),
    ),
}

_INT8 = {
    "mode": Knob("dynamic", ("dynamic", "static"), "Scale activations at each call, or as calibrated on data."),
    "weights": Knob("int8", ("int8", "uint8"), "The weights' type."),
    "activations": Knob("uint8", ("uint8", "int8"), "The activations' type. Integer operators take uint8 only."),
    "per_channel": Knob.switch(True, "One scale for each output channel of a weight."),
    "reduce_range": replace(
        Knob.switch(False, "7-bit weights, which cannot saturate on x86 without VNNI."), remedies=("on",)
    ),
    "smooth": Knob(
        "off",
        (),
        "How much of the activations' outliers moves into the weights: off, or from 0 to 1.",
        pattern=r"off|0?\.[0-9]{1,6}|0|1|1\.0{1,6}",
        remedies=("0.5", "0.65", "0.8", "0.9"),
    ),
    "calibration": Knob(
        "minmax",
        ("minmax", "entropy", "percentile"),
        "How static mode finds the ranges.",
        remedies=("percentile", "entropy"),
        only_with=(STATIC,),
    ),
    "convolutions": Knob.switch(True, "Quantise convolutions too. Dynamic int8 makes them several times as slow."),
    "embeddings": replace(Knob.switch(False, "Store embedding tables in int8 too.", promising=True), remedies=("off",)),
}
INT8 = {
    f"-int8:{name}": replace(knob, only_with=(("-precision", "int8"), *knob.only_with)) for name, knob in _INT8.items()
}
INT8["-int8:embeddings"] = replace(INT8["-int8:embeddings"], operators=("Gather",))

_IN_BLOCKS = (("-precision", "|".join(BLOCK_BITS)),)
BLOCKS = {
    "-blocks:size": Knob(
        "64", ("32", "64", "128"), "How many weights share a scale.", remedies=("32",), only_with=_IN_BLOCKS
    ),
    "-blocks:rounding": Knob(
        "nearest",
        ("nearest", "data"),
        "Round each 4-bit weight to the nearest value, or so that the products on data stay nearest (GPTQ).",
        remedies=("data",),
        only_with=(("-precision", "int4"),),
    ),
}
ARITHMETIC = {
    "-blocks:arithmetic": Knob(
        "int8",
        ("int8", "fp32"),
        "The type in which a block is multiplied. int8 rounds the activations too, block by block.",
        remedies=("fp32",),
        only_with=_IN_BLOCKS,
    )
}
GRAPH = {
    FUSED: Knob.switch(True, "Keep attention, rotary embeddings and RMS norms as one operator each."),
    TIED: Knob.switch(False, "Look embeddings up in the quantised output head, where the model ties the two."),
}


def for_graph(recipes: Sequence[KnobValues], operators: Collection[str] | None) -> list[KnobValues]:
    """A backend's recipes for a graph with these operators, the likeliest winner first.

    Only static int8 has fast convolutions. So it goes first where there are any, and dynamic int8 leaves them alone.
    """
    if "Conv" not in (operators or ()):
        return list(recipes)
    first: list[KnobValues] = []
    last: list[KnobValues] = []
    for recipe in recipes:
        if recipe.get("-int8:mode") == "dynamic":
            last.append({**recipe, "-int8:convolutions": "off"})
        elif recipe.get("-precision") in BLOCK_BITS:
            last.append(recipe)
        else:
            first.append(recipe)
    return first + last


def smallest(recipe: KnobValues) -> KnobValues:
    """Add int8 embeddings to an int8 route. Tables in fp32 might alone use up a guard's budget on size."""
    if recipe.get("-precision") != "int8" or TIED in recipe:
        return recipe
    return {**recipe, "-int8:embeddings": "on"}


@dataclass(frozen=True)
class Recipe:
    """The values of the knobs that say how to quantise."""

    dynamic: bool
    weights: str
    activations: str
    per_channel: bool
    reduce_range: bool
    calibration: str
    alpha: float | None
    """The strength of smoothing. None if it is off."""
    convolutions: bool
    embeddings: bool
    block_size: int
    rounds_by_data: bool
    int8_arithmetic: bool
    ties_embedding: bool

    @property
    def levels(self) -> int:
        """How many steps a weight has to each side of 0."""
        return 63 if self.reduce_range else 127

    def scale_axis(self, channels: int | None) -> int | None:
        """The axis of a weight that gets a scale for each index, given that of its output `channels`."""
        return channels if self.per_channel else None

    @classmethod
    def of(cls, route: KnobValues) -> Recipe:
        def value(name: str) -> str:
            if not name.startswith("-"):
                name = f"-int8:{name}"
            knob = {**INT8, **BLOCKS, **ARITHMETIC, **GRAPH}[name]
            return knob.meaning(route.get(name, knob.default))

        alpha = None
        if value("smooth") != "off":
            alpha = float(value("smooth"))
        return cls(
            dynamic=value("mode") == "dynamic",
            weights=value("weights"),
            activations=value("activations"),
            per_channel=value("per_channel") == "on",
            reduce_range=value("reduce_range") == "on",
            calibration=value("calibration"),
            alpha=alpha,
            convolutions=value("convolutions") == "on",
            embeddings=value("embeddings") == "on",
            block_size=int(value("-blocks:size")),
            rounds_by_data=value("-blocks:rounding") == "data",
            int8_arithmetic=value("-blocks:arithmetic") == "int8",
            ties_embedding=value(TIED) == "on",
        )
