"""What is known of the activations: how each is smoothed, and the range that is then left.

Neither depends on which layers a route quantises, so a layer's loss is the same in every mix.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cached_property

import numpy as np
import onnx

from pytest_gpt.core.arrays import Array
from pytest_gpt.core.job import Job
from pytest_gpt.models.onnx.precision import grids
from pytest_gpt.models.onnx.precision.calibration import Calibration, CannotCalibrate
from pytest_gpt.models.onnx.precision.knobs import Recipe
from pytest_gpt.models.onnx.precision.products import Product

_LEAST_SHARE = 1e-3
"""A channel counts as at least this share of the largest. One that is silent on `data` may not be so elsewhere."""


class Activations:
    def __init__(
        self,
        job: Job,
        source: Callable[[], onnx.ModelProto],
        recipe: Recipe,
        products: Iterable[Product],
        others: Iterable[str],
    ) -> None:
        """`others` are the tensors that may be quantised besides the products' data."""
        self._recipe = recipe
        self._notes = job.notes
        self._readers: dict[str, list[Product]] = {}
        """For each tensor, the products that sum over its last axis. Only those can be smoothed."""
        by_channel = dict.fromkeys(others, False)
        for product in products:
            if product.sums_last_axis:
                self._readers.setdefault(product.data, []).append(product)
            by_channel[product.data] = product.data in self._readers
        self._calibration = Calibration(job, source, by_channel)
        self._divisors: dict[str, Array | None] = {}

    def divisor(self, name: str) -> Array | None:
        """SmoothQuant: what to divide each channel by, and to multiply its weights by. None if it is not smoothed."""
        if name not in self._divisors:
            self._divisors[name] = self._divisor(name)
        return self._divisors[name]

    def range(self, name: str, smoothed: bool) -> tuple[float, float] | None:
        """The least and greatest value that the tensor's grid must hold. None if calibration cannot see the tensor."""
        if name not in self._ranges:
            return None
        ranges = self._ranges[name]
        divisor = self.divisor(name)
        if smoothed and divisor is not None:
            ranges = ranges / divisor
        # Where a tensor has a divisor, its limit is measured on the smoothed values, and holds for no others.
        limit_applies = smoothed or divisor is None
        limit = np.inf
        if self._recipe.calibration != "minmax" and limit_applies:
            limit = float(self._limits.get(name, np.inf))
        lows, highs = ranges
        return max(float(lows.min()), -limit), min(float(highs.max()), limit)

    def rows(self, name: str) -> Array | None:
        """Some rows that the tensor had on `data`, after any smoothing. None if calibration cannot see it."""
        if name not in self._rows:
            return None
        divisor = self.divisor(name)
        return self._rows[name] if divisor is None else self._rows[name] / divisor

    def _divisor(self, name: str) -> Array | None:
        alpha = self._recipe.alpha
        if alpha is None or not self._readers.get(name) or name not in self._ranges:
            return None
        weights = (reader.weight() for reader in self._readers[name])
        by_weight = np.max([grids.largest(weight, max(weight.ndim - 2, 0)) for weight in weights], axis=0)
        by_data = np.abs(self._ranges[name]).max(0)
        if not (by_data.any() and by_weight.any() and np.isfinite(by_weight).all()):
            return None
        data = np.maximum(by_data / by_data.max(), _LEAST_SHARE)
        weight = np.maximum(by_weight / by_weight.max(), _LEAST_SHARE)
        divisor = data**alpha / weight ** (1 - alpha)
        return np.asarray(divisor / np.median(divisor), np.float32)

    @cached_property
    def _ranges(self) -> dict[str, Array]:
        return self._measured(self._calibration.ranges)

    @cached_property
    def _rows(self) -> dict[str, Array]:
        return self._measured(self._calibration.rows)

    def _measured(self, measure: Callable[[], dict[str, Array]]) -> dict[str, Array]:
        try:
            return measure()
        except CannotCalibrate as why:
            self._notes.append(f"nothing is calibrated or smoothed, since ONNX Runtime cannot load the model: {why}")
            return {}

    @cached_property
    def _limits(self) -> dict[str, Array]:
        """The magnitude at which each tensor is clipped, after any smoothing."""
        divisors = {}
        tops = {}
        for name, ranges in self._ranges.items():
            divisor = self.divisor(name)
            if divisor is not None:
                divisors[name] = divisor
            tops[name] = float(np.abs(ranges / divisors.get(name, 1)).max())
        return self._calibration.limits(self._recipe.calibration, tops, divisors, str(self._recipe.alpha))
