"""What the rewrites of one route did, and what they could not do."""

from __future__ import annotations

from collections.abc import Mapping

import onnx

from pytest_gpt.core.problem import counted, listing


class Stays(Exception):
    """A node cannot be converted. The text says why."""


class Outcome:
    def __init__(self) -> None:
        self.effective: set[str] = set()
        """The knobs that changed a node."""
        self._left: dict[tuple[str, str], list[str]] = {}

    def changed(self, node: onnx.NodeProto) -> None:
        self.effective.add(node.doc_string)  # That is where `prepare.normalise` puts a node's knob.

    def stays(self, node: onnx.NodeProto, precision: str, why: str) -> None:
        self._left.setdefault((precision, why), []).append(node.name)

    def notes(self, asked: Mapping[str, str]) -> list[str]:
        """Tell the user of each knob that changed nothing, and of the nodes that stay as they were."""
        notes = []
        for knob, value in asked.items():
            if value != "fp32" and knob not in self.effective:
                notes.append(
                    f"{knob}={value} left the graph unchanged: no node that it covers can be converted to {value}"
                )
        for (precision, why), names in self._left.items():
            notes.append(f"{counted(len(names), 'node')} not in {precision} ({listing(names, 3)}): {why}")
        return notes
