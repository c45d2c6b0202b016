"""Train a tumour classifier, and write it to models/.

The data is the Breast Cancer Wisconsin (Diagnostic) set, by Wolberg, Street and Mangasarian, as scikit-learn ships it.
"""

from __future__ import annotations

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import StandardScaler

MODEL = Path(__file__).parent / "models" / "classifier.onnx"
LAYERS = ("block1/input", "block1/dense", "block2/dense", "block3/dense", "block4/dense", "block4/head")


def split() -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Features and labels for training, for tuning and for the holdout."""
    features, labels = load_breast_cancer(return_X_y=True)
    x, rest_x, y, rest_y = train_test_split(features.astype(np.float32), labels, test_size=256, random_state=0)
    return {"train": (x, y), "tune": (rest_x[:128], rest_y[:128]), "holdout": (rest_x[128:], rest_y[128:])}


def patients(part: str) -> list[dict[str, np.ndarray]]:
    """One sample is one call of the model, and this model is called for one patient at a time."""
    return [{"features": row[None]} for row in split()[part][0]]


def to_onnx(weights: list[np.ndarray], biases: list[np.ndarray]) -> onnx.ModelProto:
    nodes, tensors, value = [], [], "features"
    for layer, weight, bias in zip(LAYERS, weights, biases, strict=True):
        tensors.append(numpy_helper.from_array(weight.astype(np.float32), f"{layer}.weight"))
        tensors.append(numpy_helper.from_array(bias.astype(np.float32), f"{layer}.bias"))
        activation, result = ("Sigmoid", "benign") if layer == LAYERS[-1] else ("Relu", f"{layer}.out")
        inputs = [value, f"{layer}.weight", f"{layer}.bias"]
        nodes.append(helper.make_node("Gemm", inputs, [f"{layer}.sum"], f"/{layer}/Gemm"))
        nodes.append(helper.make_node(activation, [f"{layer}.sum"], [result], f"/{layer}/{activation}"))
        value = result
    graph = helper.make_graph(
        nodes,
        "classifier",
        [helper.make_tensor_value_info("features", TensorProto.FLOAT, ["batch", 30])],
        [helper.make_tensor_value_info("benign", TensorProto.FLOAT, ["batch", 1])],
        tensors,
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def main() -> None:
    x, y = split()["train"]
    scaler = StandardScaler().fit(x)
    network = MLPClassifier((512,) * 5, alpha=1.0, early_stopping=True, random_state=0)
    network.fit(scaler.transform(x), y)

    # Folding the scaler into the first layer saves a step at run time. It also means that this layer sees raw
    # features, from 0.001 to 4000, which one int8 scale cannot hold.
    weights, biases = list(network.coefs_), list(network.intercepts_)
    biases[0] = biases[0] - (scaler.mean_ / scaler.scale_) @ weights[0]
    weights[0] = weights[0] / scaler.scale_[:, None]

    MODEL.parent.mkdir(exist_ok=True)
    onnx.save(to_onnx(weights, biases), MODEL)


if __name__ == "__main__":
    main()
