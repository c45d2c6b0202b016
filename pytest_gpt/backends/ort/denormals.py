"""Denormal weights, which weight decay leaves behind. On many x86 CPUs a product with them is far slower.

They are zeroed in the file: ONNX Runtime's own switch reaches the calling thread only in a process's first session.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from pytest_gpt.core.job import Job
from pytest_gpt.core.routes import Knob

if TYPE_CHECKING:
    import onnx

NAME = "-ort:denormal_weights"
KNOB = Knob("keep", ("keep", "zero"), "Whether fp32 weights below 1.2e-38 become 0.", promising=("zero",))

_TELLING_SHARE = 0.001
"""Fewer of a tensor's weights than this cost no time worth a note."""


def treat(model: onnx.ModelProto, job: Job) -> None:
    """Set them to zero if the route says so, and else note them."""
    from onnx import TensorProto, numpy_helper

    from pytest_gpt.models.onnx import onnx_files

    count = 0
    for tensor in onnx_files.tensors(model):
        if tensor.data_type != TensorProto.FLOAT or not tensor.dims:  # A scalar may be an epsilon, or a scale.
            continue
        values = numpy_helper.to_array(tensor)
        # By their bits, since a thread that takes denormal numbers for zero does so in a comparison too.
        magnitudes = values.view(np.uint32) & 0x7FFFFFFF
        is_denormal = (magnitudes > 0) & (magnitudes < 0x00800000)
        found = int(np.count_nonzero(is_denormal))
        if found and job.route.get(NAME) == "zero":
            tensor.CopyFrom(numpy_helper.from_array(np.where(is_denormal, np.float32(0), values), tensor.name))
        elif found > values.size * _TELLING_SHARE:
            count += found
    if count:
        job.notes.append(f"{count:,} weights are denormal numbers, which can make it far slower; try {NAME}=zero")
