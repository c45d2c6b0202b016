"""How a runtime wants low precision spelled in a graph."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import onnx


@dataclass(frozen=True)
class Dialect:
    integer_operators: bool = False
    """Whether it has MatMulInteger and its kin, and takes a convolution's bias in int32."""
    block_operators: bool = False
    """Whether it has MatMulNBits and GatherBlockQuantized."""
    quantised_outputs: bool = False
    """Whether it fuses an int8 convolution only if its result is quantised too."""
    compiles: bool = False
    """Whether it places the conversions itself. It then takes zero points of 0, int8 weights as floats under Q/DQ,
    scales in the type of the values around them, activations in fp8, and int4 weights only in a 16-bit product."""
    runs: Callable[[onnx.ModelProto], bool] = lambda model: True
    """Whether it has a kernel for the one node of this model, which may be in fp16 or bf16."""
    fp32_bodies: tuple[str, ...] = ()
    """The operators whose subgraphs it cannot build with a Cast in them."""
