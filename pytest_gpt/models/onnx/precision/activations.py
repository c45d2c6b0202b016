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
"""Of the largest channel. One that is silent on `data` may not be so on other samples."""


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
        self._recipe, self._notes = recipe, job.notes
        self._readers: dict[str, list[Product]] = {}
        for product in products:
            self._readers.setdefault(product.data, []).extend([product] * product.sums_last_axis)
        by_channel = dict.fromkeys(others, False) | {name: bool(own) for name, own in self._readers.items()}
        self._calibration = Calibration(job, source, by_channel)
        self._divisors: dict[str, Array | None] = {}

    def divisor(self, name: str) -> Array | None:
        """SmoothQuant: what to divide each channel by, and to multiply its weights by. None if it is not smoothed."""
        if name not in self._divisors:
            self._divisors[name] = self._divisor(name)
        return self._divisors[name]

    def range(self, name: str, smoothed: bool) -> tuple[float, float] | None:
        """None if calibration cannot see the tensor."""
        if name not in self._ranges:
            return None
        divisor = self.divisor(name)
        low, high = self._ranges[name] / divisor if smoothed and divisor is not None else self._ranges[name]
        clips = self._recipe.calibration != "minmax" and (smoothed or divisor is None)
        limit = float(self._limits.get(name, np.inf)) if clips else np.inf
        return max(float(low.min()), -limit), min(float(high.max()), limit)

    def _divisor(self, name: str) -> Array | None:
        alpha = self._recipe.alpha
        if alpha is None or not self._readers.get(name) or name not in self._ranges:
            return None
        weights = (reader.weight() for reader in self._readers[name])
        by_weight = np.max([grids.largest(weight, max(weight.ndim - 2, 0)) for weight in weights], axis=0)
        by_data = np.abs(self._ranges[name]).max(0)
        if not (by_data.any() and by_weight.any() and np.isfinite(by_weight).all()):
            return None
        data, weight = (np.maximum(side / side.max(), _LEAST_SHARE) for side in (by_data, by_weight))
        divisor = data**alpha / weight ** (1 - alpha)
        return np.asarray(divisor / np.median(divisor), np.float32)

    @cached_property
    def _ranges(self) -> dict[str, Array]:
        try:
            return self._calibration.ranges()
        except CannotCalibrate as why:
            self._notes.append(f"nothing is calibrated or smoothed, since ONNX Runtime cannot load the model: {why}")
            return {}

    @cached_property
    def _limits(self) -> dict[str, Array]:
        divisors = {name: divisor for name in self._ranges if (divisor := self.divisor(name)) is not None}
        tops = {name: float(np.abs(both / divisors.get(name, 1)).max()) for name, both in self._ranges.items()}
        return self._calibration.limits(self._recipe.calibration, tops, divisors, str(self._recipe.alpha))
