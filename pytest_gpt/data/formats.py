"""Readers for the files that samples come in. None of them runs code from a file."""

from __future__ import annotations

import base64
import io
import json
import os
import pickle
import warnings
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from google.protobuf.message import DecodeError

from pytest_gpt.core import files
from pytest_gpt.core.arrays import Array
from pytest_gpt.core.problem import Problem, reason
from pytest_gpt.data.signature import as_array
from pytest_gpt.store.arrays import dtype_named

UNNAMED = ""
"""The key of an array that came without a name."""

Values = dict[str, object]

_PICKLES = (".pkl", ".pickle", ".pt", ".pth", ".joblib")
_SAVE_AS_NPZ = "Save each sample with numpy.savez(path, name=array, ...), from arrays of numbers or strings."
_ONE_ON_EACH_LINE = 'Write one sample on each line, as in {"x": [[1, 2]]}.'
_SAFETENSORS_TYPES = {"BOOL": "bool", "BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}
_SAFETENSORS_KINDS = {"F": "float", "I": "int", "U": "uint"}
"""The other types are one of these letters and a number of bits."""


@dataclass(frozen=True)
class RawBytes:
    """A trtexec `.bin` file: values without a type or a shape."""

    content: bytes


class _Refused(Exception):
    """A fault and its remedy, from a reader that does not know how its file is shown."""


def is_data_file(path: Path) -> bool:
    return path.suffix.lower() in (*_READERS, *_PICKLES)


def holds_one_array(path: Path) -> bool:
    return path.suffix.lower() in (".npy", ".bin", ".pb")


def read(path: Path, name: str, what: str) -> list[Values]:
    """The samples in one file. Messages call the file `name`, and start with the keyword `what`."""
    if os.path.islink(path) and not os.path.exists(path):
        raise Problem(
            f"{what}: {name} is a broken link to {os.readlink(path)}", "Restore what it points to, or delete the link."
        )
    files.require_file(path, name, what)
    suffix = path.suffix.lower()
    if suffix in _PICKLES:
        raise Problem(f"{what}: {name} is pickled, and loading that could run code", _SAVE_AS_NPZ)
    if suffix not in _READERS:
        raise Problem(f"{what}: {name} is not in a known format", f"Use one of: {', '.join(_READERS)}.")
    try:
        return _READERS[suffix](path)
    except _Refused as refusal:
        fault, remedy = refusal.args
        raise Problem(f"{what}: {name} {fault}", remedy) from None
    except (
        ValueError,
        TypeError,
        LookupError,
        EOFError,
        MemoryError,
        DecodeError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise Problem(f"{what}: {name} is not a valid {suffix} file: {reason(error, 200)}", "Save it again.") from None


def _read_array(file: IO[bytes]) -> Array:
    """Read one array in NumPy's .npy format."""
    try:
        return np.lib.format.read_array(file, allow_pickle=False)
    except ValueError:
        file.seek(0)
        if _declares_objects(file):
            raise _Refused("holds pickled objects, and loading those could run code", _SAVE_AS_NPZ) from None
        raise


def _declares_objects(file: IO[bytes]) -> bool:
    """Whether the header of a .npy file says that it holds Python objects. False if the header is damaged."""
    try:
        if np.lib.format.read_magic(file) == (1, 0):
            _, _, dtype = np.lib.format.read_array_header_1_0(file)
        else:  # Version 3 differs from 2 only in how the names of fields are encoded.
            _, _, dtype = np.lib.format.read_array_header_2_0(file)
    except ValueError:
        return False
    return dtype.hasobject


def _npy(path: Path) -> list[Values]:
    with path.open("rb") as file:
        return [{UNNAMED: _read_array(file)}]


def _npz(path: Path) -> list[Values]:
    sample: Values = {}
    with zipfile.ZipFile(path) as archive:
        for member in archive.namelist():
            with archive.open(member) as file:
                sample[member.removesuffix(".npy")] = _read_array(file)
    if list(sample) == ["arr_0"]:  # numpy.savez gives this name to an array that has none.
        return [{UNNAMED: sample["arr_0"]}]
    return [sample]


def _safetensors(path: Path) -> list[Values]:
    # The safetensors package would be one more dependency, and its NumPy reader has no bfloat16.
    content = memoryview(path.read_bytes())
    header_end = 8 + int.from_bytes(content[:8], "little")
    header = dict(json.loads(bytes(content[8:header_end])))
    sample: Values = {}
    for name, entry in header.items():
        if name == "__metadata__":
            continue
        code = entry["dtype"]
        type_name = _SAFETENSORS_TYPES.get(code)
        if type_name is None:
            type_name = _SAFETENSORS_KINDS[code[0]] + code[1:]
        start, end = entry["data_offsets"]
        flat = np.frombuffer(content[header_end + start : header_end + end], dtype_named(type_name))
        sample[name] = flat.reshape(entry["shape"])
    return [sample]


def _tensor_proto(path: Path) -> list[Values]:
    import onnx

    tensor = onnx.TensorProto.FromString(path.read_bytes())
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        raise ValueError("its values are in another file")
    return [{tensor.name: onnx.numpy_helper.to_array(tensor)}]


def _json(path: Path) -> list[Values]:
    """One sample or a list of them, as Polygraphy's saved inputs are."""
    samples = json.loads(path.read_bytes())
    if not isinstance(samples, list):
        samples = [samples]
    if not all(isinstance(sample, dict) for sample in samples):
        raise ValueError("expected a list of objects, each from input name to array")
    return [_json_sample(sample) for sample in samples]


def _json_lines(path: Path) -> list[Values]:
    samples = []
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        if not line.strip():
            continue
        try:
            sample = json.loads(line)
        except json.JSONDecodeError as error:
            raise _Refused(f"has no JSON on line {number}: {error.msg}", _ONE_ON_EACH_LINE) from None
        if not isinstance(sample, dict):
            raise _Refused(f"has no object on line {number}", _ONE_ON_EACH_LINE)
        samples.append(_json_sample(sample))
    return samples


def _json_sample(sample: dict[str, Any]) -> Values:
    return {name: _json_value(value) for name, value in sample.items()}


def _json_value(value: Any) -> object:
    """The array, if Polygraphy saved one here. Any other value stays as it is, however it is nested."""
    # Polygraphy marks its objects by a key, such as "polygraphy_class", that has changed between its versions.
    if not (isinstance(value, dict) and any("polygraphy" in key for key in value)):
        return value
    if "tensor" in value:
        return _torch_tensor(base64.b64decode(value["tensor"], validate=True))
    if "array" not in value:
        raise ValueError("it holds an object of Polygraphy's that is no array or tensor")
    return _read_array(io.BytesIO(base64.b64decode(value["array"], validate=True)))


def _torch_tensor(content: bytes) -> object:
    install = 'Install it with:  pip install "torch>=2.6". Or save the inputs as NumPy arrays.'
    try:
        import torch
    except ImportError:
        raise _Refused("holds PyTorch tensors, and PyTorch is not installed", install) from None
    if torch.__version__ < "2.6":  # Compared as versions. Before it, weights_only could run code: CVE-2025-32434.
        raise _Refused(f"holds PyTorch tensors, which PyTorch {torch.__version__} cannot load safely", install)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tensor = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
        if not isinstance(tensor, torch.Tensor):
            raise ValueError(f"it holds a {type(tensor).__name__} in place of a tensor")
        return as_array(tensor, "a tensor")
    except pickle.UnpicklingError:
        raise _Refused("holds a damaged tensor, or pickled objects that could run code", _SAVE_AS_NPZ) from None
    except Exception as error:  # PyTorch has many kinds for a damaged file.
        raise ValueError(str(error)) from None


_READERS: dict[str, Callable[[Path], list[Values]]] = {
    ".npz": _npz,
    ".npy": _npy,
    ".safetensors": _safetensors,
    ".pb": _tensor_proto,
    ".json": _json,
    ".jsonl": _json_lines,
    ".bin": lambda path: [{UNNAMED: RawBytes(path.read_bytes())}],
}
