"""Writing products by weights that have a scale for each block."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from pytest_gpt.core import files
from pytest_gpt.core.arrays import Array
from pytest_gpt.core.identity import digest
from pytest_gpt.core.job import Job
from pytest_gpt.models.onnx.precision import blocks, integer, qdq
from pytest_gpt.models.onnx.precision.activations import Activations
from pytest_gpt.models.onnx.precision.blocks import Blocks
from pytest_gpt.models.onnx.precision.dialect import Dialect
from pytest_gpt.models.onnx.precision.knobs import BLOCK_BITS, Recipe
from pytest_gpt.models.onnx.precision.outcome import Stays
from pytest_gpt.models.onnx.precision.products import Product
from pytest_gpt.models.onnx.precision.writer import Writer

_ACCURACY_LEVELS = {True: 4, False: 1}
"""How MatMulNBits spells int8 and fp32 arithmetic."""


class BlockProducts:
    def __init__(self, job: Job, recipe: Recipe, dialect: Dialect, activations: Activations, in_fp16: bool) -> None:
        self._job = job
        self._recipe = recipe
        self._dialect = dialect
        self._activations = activations
        self._in_fp16 = in_fp16

    def require_convertible(self, product: Product, precision: str, weight: Array) -> None:
        size = self._recipe.block_size
        if not product.sums_last_axis or weight.ndim != 2:
            raise Stays(f"{precision} needs a product by a matrix")
        if len(weight) % size and not self._dialect.block_operators:
            raise Stays(f"{precision} needs a product by a matrix whose rows are a multiple of {size}")

    def multiply(
        self, write: Writer, pairs: qdq.Pairs, product: Product, precision: str, data: str, weight: Array
    ) -> str:
        """Write the product, without its bias, and return the name of its result in fp32."""
        rounded = self._rounded(product, weight, BLOCK_BITS[precision])
        if not self._dialect.block_operators:
            return pairs.multiply_blocks(data, rounded, self._in_fp16)
        inputs, outputs = weight.shape
        values, scale, zero = rounded.packed()
        stored = [write.weight("weight", values), write.weight("scale", scale)]
        if rounded.bits == 4:
            stored.append(write.weight("zero", zero))
        form: dict[str, Any] = {"domain": integer.DOMAIN, "bits": rounded.bits, "block_size": self._recipe.block_size}

        def look_up(own: Writer, indices: str) -> str:
            table = own.add("Reshape", stored[0], own.weight("shape", np.array([outputs, -1], np.int64)))
            return own.add("GatherBlockQuantized", table, indices, *stored[1:], gather_axis=0, quantize_axis=1, **form)

        if inputs % self._recipe.block_size == 0:
            write.columns = look_up
        level = _ACCURACY_LEVELS[self._recipe.int8_arithmetic]
        return write.add_main("MatMulNBits", data, *stored, K=inputs, N=outputs, accuracy_level=level, **form)

    def _rounded(self, product: Product, weight: Array, bits: int) -> Blocks:
        recipe = self._recipe
        with_zero = bits == 4 and self._dialect.block_operators
        if bits == 8 or not recipe.rounds_by_data:
            return blocks.rounded(weight, bits, recipe.block_size, with_zero)
        # This takes long, and comes out the same in every mix of layers.
        known_by = digest([str(self._job.model), product.node.name, recipe.block_size, recipe.alpha, with_zero])
        path = Path(self._job.shared, f"rounded-{known_by[:16]}.npz")
        if not path.exists():
            found = blocks.rounded(weight, bits, recipe.block_size, with_zero, self._activations.rows(product.data))
            with files.atomic(path) as file:
                np.savez(file, found.values, found.scale, found.zero)
        with np.load(path) as kept:
            values, scale, zero = kept.values()
        return Blocks(values, scale, zero, bits)
