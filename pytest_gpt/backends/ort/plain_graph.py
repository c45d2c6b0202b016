"""The nodes and constants of an ONNX file, read straight from its protobuf, since `load()` must work without ONNX."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from pytest_gpt.core.arrays import Array

UINT8, INT8 = 2, 3

# The numbers of the fields in onnx.proto.
_MODEL_GRAPH = 7
_GRAPH_NODE, _GRAPH_INITIALIZER = 1, 5
_NODE_INPUT, _NODE_OUTPUT, _NODE_OP_TYPE, _NODE_ATTRIBUTE = 1, 2, 4, 5
_ATTRIBUTE_GRAPH = 6
_TENSOR_TYPE, _TENSOR_INT32_DATA, _TENSOR_NAME, _TENSOR_RAW_DATA, _TENSOR_EXTERNAL = 2, 5, 8, 9, 13
_ENTRY_KEY, _ENTRY_VALUE = 1, 2

_NUMBER, _WITH_LENGTH = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
"""By protobuf's wire type."""

_Message = dict[int, list[Any]]


@dataclass(frozen=True)
class Node:
    op_type: str
    inputs: list[str]
    outputs: list[str]


@dataclass(frozen=True)
class Constant:
    type: int
    _tensor: _Message
    _folder: Path

    def int8_values(self) -> Array:
        """The values of a constant of type `INT8`, as a flat array."""
        if self._tensor[_TENSOR_EXTERNAL]:
            entries = [_fields(entry) for entry in self._tensor[_TENSOR_EXTERNAL]]
            place = {_texts(entry, _ENTRY_KEY)[0]: _texts(entry, _ENTRY_VALUE)[0] for entry in entries}
            count = int(place.get("length", -1))
            offset = int(place.get("offset", 0))
            return np.fromfile(self._folder / place["location"], np.int8, count, offset=offset)
        if self._tensor[_TENSOR_RAW_DATA]:
            return np.frombuffer(self._tensor[_TENSOR_RAW_DATA][0], np.int8)
        packed = memoryview(b"".join(self._tensor[_TENSOR_INT32_DATA]))
        values = []
        at = 0
        while at < len(packed):
            value, at = _number(packed, at)
            values.append(value % 256)
        return np.array(values, np.uint8).view(np.int8)


@dataclass
class Graph:
    """A model's nodes and constants, including those in the bodies of loops and branches."""

    nodes: list[Node] = field(default_factory=list)
    constants: dict[str, list[Constant]] = field(default_factory=dict)
    """By name. Each is a list, since two branches may use one name."""


def read(path: Path) -> Graph:
    graph = Graph()
    waiting = _fields(memoryview(path.read_bytes()))[_MODEL_GRAPH]
    while waiting:
        body = _fields(waiting.pop())
        for tensor in map(_fields, body[_GRAPH_INITIALIZER]):
            constant = Constant(tensor[_TENSOR_TYPE][0], tensor, path.parent)
            graph.constants.setdefault(_texts(tensor, _TENSOR_NAME)[0], []).append(constant)
        for node in map(_fields, body[_GRAPH_NODE]):
            op_type = _texts(node, _NODE_OP_TYPE)[0]
            graph.nodes.append(Node(op_type, _texts(node, _NODE_INPUT), _texts(node, _NODE_OUTPUT)))
            for attribute in map(_fields, node[_NODE_ATTRIBUTE]):
                waiting += attribute[_ATTRIBUTE_GRAPH]
    return graph


def _fields(content: memoryview) -> _Message:
    """A message's values by field: integers, or else bytes."""
    message: _Message = defaultdict(list)
    at = 0
    while at < len(content):
        tag, at = _number(content, at)
        number, wire_type = divmod(tag, 8)
        if wire_type == _NUMBER:
            value, at = _number(content, at)
            message[number].append(value)
            continue
        if wire_type == _WITH_LENGTH:
            length, at = _number(content, at)
        else:
            length = _FIXED_BYTES[wire_type]
        message[number].append(content[at : at + length])
        at += length
    return message


def _number(content: memoryview, at: int) -> tuple[int, int]:
    """The integer that starts here, and the place after it. Each byte holds 7 bits, and says if another follows."""
    value = shift = 0
    while True:
        more, bits = divmod(content[at], 128)
        value |= bits << shift
        shift += 7
        at += 1
        if not more:
            return value, at


def _texts(message: _Message, number: int) -> list[str]:
    return [bytes(value).decode(errors="surrogateescape") for value in message[number]]
