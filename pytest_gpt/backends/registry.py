"""Which backends there are: ours, and those that installed packages offer."""

from __future__ import annotations

from dataclasses import dataclass
from importlib import metadata
from typing import TYPE_CHECKING

from pytest_gpt.core.platform import Platform
from pytest_gpt.core.problem import Problem, nearest
from pytest_gpt.core.verdicts import Verdict

if TYPE_CHECKING:
    from pytest_gpt.backends.protocol import Backend, GraphBackend

GROUP = "pytest_gpt.backends"

OURS = {
    "tensorrt": "pytest_gpt.backends.trt.backend:TrtBackend",
    "onnxruntime": "pytest_gpt.backends.ort.backend:OrtBackend",
    "openvino": "pytest_gpt.backends.openvino.backend:OpenVinoBackend",
    "inductor-cpu": "pytest_gpt.backends.inductor.backend:CpuBackend",
    "inductor-cuda": "pytest_gpt.backends.inductor.backend:CudaBackend",
}
AUTO = ("tensorrt", "onnxruntime")
"""What `auto` chooses from, in this order. It never grows, so that installing a package orphans no pin."""
WHOLE_IN_ONE_PACKAGE = ("onnxruntime", "openvino")
"""Their runtimes load engines without their dependencies, one of which would send telemetry."""
REFERENCE = "onnxruntime"
"""The backend that computes an ONNX model's references, with `REFERENCE_ROUTE`. It is installed with this package."""
REFERENCE_ROUTE = {"-ort:graph_optimization_level": "ORT_DISABLE_ALL"}

NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1", "OPENVINO_TELEMETRY_OPTOUT": "1"}
"""The runtimes' documented switches. A value that the user has set stands."""


@dataclass(frozen=True)
class Entry:
    """Where a backend's class is found."""

    name: str
    target: str
    """As in `module:Class`."""
    package: str = "pytest-gpt"

    def load(self) -> type[Backend]:
        kind: type[Backend] = metadata.EntryPoint(self.name, self.target, GROUP).load()
        return kind


def entries() -> list[Entry]:
    """Every backend on offer. None is imported, so a broken package spoils only the guards that name it."""
    found = [Entry(name, target) for name, target in OURS.items()]
    for point in metadata.entry_points(group=GROUP):
        package = point.dist.name if point.dist else point.module
        found.append(Entry(point.name, point.value, package))
    return found


def names() -> list[str]:
    return list(dict.fromkeys(entry.name for entry in entries()))


def find(name: object) -> Entry:
    found = {entry.target: entry for entry in entries() if entry.name == name}
    if not found:
        raise Problem(
            f"backend: there is no backend {name!r}",
            nearest(str(name), ["auto", *names()]),
            "If a package offers it, install that package.",
        )
    if len(found) > 1:
        packages = " and ".join(sorted(entry.package for entry in found.values()))
        raise Problem(
            f"backend: the packages {packages} each offer a backend named {name!r}",
            "Uninstall one of them, or rename its entry point.",
            verdict=Verdict.UNAVAILABLE,
        )
    return next(iter(found.values()))


def requirements(platform: Platform) -> list[str]:
    """The lines for pip that give a platform's runtime. It need not be installed here."""
    if platform.backend not in OURS:
        for point in metadata.entry_points(group=GROUP, name=platform.backend):
            if point.dist:
                return [f"{point.dist.name}=={point.dist.version}  # It was checked with {platform.runtime}."]
        return [f"# Also install the package that offers the backend {platform.backend}, with {platform.runtime}."]
    # Ours give their runtime as its package's name and version, which TensorRT may follow with "for CUDA 13".
    runtime, _, cuda = platform.runtime.partition(" for CUDA ")
    package, _, version = runtime.partition(" ")
    if cuda:
        package += f"_cu{cuda}"
    lines = [f"{package}=={version}"]
    if platform.backend == "tensorrt":
        bindings = "cuda-bindings>=12.8"
        if cuda == "12" or "(CUDA 12." in platform.driver:
            bindings += ",<13"
        lines += [bindings, "cuda-core>=1.0", "nvidia-ml-py>=12"]
    return lines


def ours() -> dict[str, type[Backend]]:
    """The classes of the backends that ship with this package. Importing them starts no runtime."""
    return {name: Entry(name, target).load() for name, target in OURS.items()}


def automatic() -> dict[str, type[GraphBackend]]:
    """The classes of the backends in `AUTO`."""
    from pytest_gpt.backends.protocol import GraphBackend

    return {name: kind for name, kind in ours().items() if name in AUTO and issubclass(kind, GraphBackend)}
