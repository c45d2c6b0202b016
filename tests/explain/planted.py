"""A stack of dense layers, with faults planted in one of them."""

import numpy as np
import onnx
from onnx import TensorProto, helper

from pytest_gpt import Tolerance
from pytest_gpt.core.verdicts import Outcome
from pytest_gpt.guard.modes import CHECK

from support import ONE_THREAD, model_of

WIDTH = 64
DATA = [{"x": np.random.default_rng(seed).normal(size=(8, WIDTH)).astype("f")} for seed in range(4)]
KEYWORDS = {"data": DATA, "tolerance": Tolerance("cos", 0.01), "backend": "onnxruntime"}
INT8 = f"{ONE_THREAD} -precision=int8 -int8:reduce_range=on"


def in_fp16(model, tensor):
    """As if a runtime stored this tensor in fp16."""
    (place,) = [index for index, node in enumerate(model.graph.node) if tensor in node.output]
    model.graph.node[place].output[0] = "wide"
    model.graph.node.insert(place + 1, helper.make_node("Cast", ["wide"], ["narrow"], to=TensorProto.FLOAT16))
    model.graph.node.insert(place + 2, helper.make_node("Cast", ["narrow"], [tensor], to=TensorProto.FLOAT))
    return model


def name(index):
    return f"/{index}/MatMul"


def stack(count=5, scaled=None, by=1.0, channels=1, retrained=None, wide=None, named=True):
    """The input of layer `scaled` has some `channels` scaled up, and its weights undo that: fp32 gives the same."""
    rng = np.random.default_rng(0)
    nodes, weights, value = [], {}, "x"

    def add(operator, index, *others):
        nonlocal value
        own = f"/{index}/{operator}"
        nodes.append(helper.make_node(operator, [value, *others], [f"{own}:0"], own if named else None))
        value = f"{own}:0"

    for index in range(count):
        weight = np.linalg.qr(rng.normal(size=(WIDTH, WIDTH)))[0].astype("f")
        if index == scaled:
            weights["scale"] = np.where(np.arange(WIDTH) < channels, by, 1).astype("f")
            weight /= weights["scale"][:, None]
            add("Mul", index, "scale")
        weights[f"w{index}"] = weight[::-1] if index == retrained else weight
        if index == wide:  # Copies of the columns, of which the first are kept.
            weights |= {f"w{index}": np.tile(weight, 400), "start": [0], "end": [WIDTH], "axis": [1]}
        add("MatMul", index, f"w{index}")
        if index == wide:
            add("Slice", index, "start", "end", "axis")
        add("LeakyRelu", index)
        nodes[-1].attribute.append(helper.make_attribute("alpha", 0.9))
    nodes[-1].output[0] = "y"
    kind = (TensorProto.FLOAT, ["rows", WIDTH])
    return model_of(nodes, {"x": kind}, {"y": kind}, weights)


def explained(lab, mode=CHECK, **settings):
    return lab.run(mode, explain=tuple(Outcome), **settings)


def supply(lab, model):
    onnx.save(model, lab.path / "engine.onnx")
    lab.declare(engine="engine.onnx", routes=None)
