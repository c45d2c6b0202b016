"""The knobs that choose a precision and the quantiser's recipe."""

from __future__ import annotations

from dataclasses import dataclass, replace

from pytest_gpt.core.routes import REST, Knob, KnobValues

QUANTISED = ("int8", "fp8", "int4")
STATIC = "-int8:mode", "static"

PRECISION = {
    "-precision": Knob(
        "fp32", ("fp32", "fp16", "bf16", *QUANTISED), "The precision of the graph. fp32 leaves it as it is."
    ),
    REST: Knob(
        "fp32",
        ("fp32", "fp16", "bf16"),
        "The type of what an int8, fp8 or int4 route leaves in floating point.",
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
    "embeddings": replace(Knob.switch(False, "Store embedding tables in int8 too.", promising=True), remedies=("off",)),
}
INT8 = {
    f"-int8:{name}": replace(knob, only_with=(("-precision", "int8"), *knob.only_with)) for name, knob in _INT8.items()
}


def smallest(recipe: KnobValues) -> KnobValues:
    """Add int8 embeddings to an int8 route. Tables in fp32 might alone use up a guard's budget on size."""
    if recipe.get("-precision") != "int8":
        return recipe
    return {**recipe, "-int8:embeddings": "on"}


@dataclass(frozen=True)
class Recipe:
    """The values of the `-int8:*` knobs."""

    dynamic: bool
    weights: str
    activations: str
    per_channel: bool
    reduce_range: bool
    calibration: str
    alpha: float | None
    """The strength of smoothing. None if it is off."""
    embeddings: bool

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
            knob = INT8[f"-int8:{name}"]
            return knob.meaning(route.get(f"-int8:{name}", knob.default))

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
            embeddings=value("embeddings") == "on",
        )
