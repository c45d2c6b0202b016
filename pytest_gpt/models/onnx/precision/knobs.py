"""The knobs that choose a precision and the quantiser's recipe."""

from __future__ import annotations

from dataclasses import dataclass, replace

from pytest_gpt.core.routes import REST, Knob, Route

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


def smallest(recipe: Route) -> Route:
    """For a guard with a budget on size, which tables in fp32 might take up alone."""
    return {**recipe, "-int8:embeddings": "on"} if recipe.get("-precision") == "int8" else recipe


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
    embeddings: bool

    @property
    def levels(self) -> int:
        """Of a weight, to each side of 0."""
        return 63 if self.reduce_range else 127

    @classmethod
    def of(cls, route: Route) -> Recipe:
        value = {name.partition(":")[2]: knob.meaning(route.get(name, knob.default)) for name, knob in INT8.items()}
        return cls(
            value["mode"] == "dynamic",
            value["weights"],
            value["activations"],
            value["per_channel"] == "on",
            value["reduce_range"] == "on",
            value["calibration"],
            None if value["smooth"] == "off" else float(value["smooth"]),
            value["embeddings"] == "on",
        )
