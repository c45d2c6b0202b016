"""The knobs that choose a precision and the quantiser's recipe."""

from __future__ import annotations

from pytest_gpt.core.routes import Knob

PRECISION = Knob("fp32", ("fp32", "fp16", "bf16", "int8"), "The precision of the graph. fp32 leaves it as it is.")

INT8 = {
    "-int8:mode": Knob("dynamic", ("dynamic", "static"), "Scale activations at each call, or as calibrated on data."),
    "-int8:weights": Knob("int8", ("int8", "uint8"), "The weights' type."),
    "-int8:activations": Knob("uint8", ("uint8", "int8"), "The activations' type. Dynamic mode has uint8 only."),
    "-int8:per_channel": Knob.switch(True, "One scale for each output channel of a weight."),
    "-int8:reduce_range": Knob.switch(False, "7-bit weights, which cannot saturate on x86 without VNNI."),
    "-int8:calibration": Knob("minmax", ("minmax", "entropy", "percentile"), "How static mode finds the ranges."),
}
