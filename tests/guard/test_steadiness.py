"""An engine that is wrong on only some calls must never be pinned."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from support import mlp


def unsteady():
    """As `mlp`, with the sign flipped on one call in ten. The seed spares a load's first calls."""
    model = mlp()
    model.graph.node[-1].output[0] = "right"
    model.graph.initializer.append(numpy_helper.from_array(np.float32(0.9), "share"))
    model.graph.node.extend(
        [
            helper.make_node("RandomUniform", [], ["luck"], shape=[1], seed=5.0),
            helper.make_node("Less", ["luck", "share"], ["lucky"]),
            helper.make_node("Neg", ["right"], ["wrong"]),
            helper.make_node("Where", ["lucky", "right", "wrong"], ["y"]),
        ]
    )
    onnx.checker.check_model(model)
    return model


def test_an_unsteady_engine_is_pinned_neither_by_a_search_nor_by_a_replay(project):
    project.pinned()
    before = project.stored()
    project.model(unsteady())
    for flags in ([], ["--trt-replay"]):
        project.run("--trt-update", "--trt-accept", *flags).fails("inaccurate", "vary from call to call")
    assert project.stored() == before
