"""An ONNX file as an engine: the user's own, or a graph that OpenVINO cannot read back from its IR."""

from __future__ import annotations

from pathlib import Path

from pytest_gpt.models.onnx import onnx_files


def files_of(path: Path) -> list[Path]:
    """The model, and the files that hold its weights."""
    model = onnx_files.read_graph(path, path.name, "engine")
    return [path, *onnx_files.weight_files(model, path.parent, path.name)]


def write(source: Path, path: Path, key: str, settings: str) -> list[Path]:
    """Copy a model, with the settings in its metadata. OpenVINO reads that into `rt_info`, under `framework`."""
    model = onnx_files.load(source)
    entry = next((entry for entry in model.metadata_props if entry.key == key), None)
    if entry is None:
        entry = model.metadata_props.add(key=key)
    entry.value = settings
    return [path, *onnx_files.save(model, path)]
