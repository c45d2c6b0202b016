"""From an exported program to an AOTInductor package."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from torch.export.passes import move_to_device_pass

from pytest_gpt.backends import cpu
from pytest_gpt.backends.inductor import knobs, precision, settings, undocumented
from pytest_gpt.core import files
from pytest_gpt.core.job import Job
from pytest_gpt.core.platform import cpu_architecture
from pytest_gpt.core.problem import Problem

_MOST_KEPT = 16
"""Packages that a later build may turn out to equal. The least recently used go first."""


def build(job: Job, kind: str) -> list[Path]:
    _require_compiler()
    program = torch.export.load(job.model)
    example = _example(program)
    only_read = _only_read(program, list(example)) if kind == "cuda" else []
    _convert(program, job)
    # With its index: a program may assert a tensor's device, and "cuda" does not equal "cuda:0".
    program = move_to_device_pass(program, torch.empty(0, device=kind).device)
    program.example_inputs = ({name: tensor.to(kind) for name, tensor in example.items()},), {}
    package = job.folder / "model.pt2"
    configs = knobs.configs(job.route, knobs.offered(kind))
    if kind == "cpu":
        configs = _portable(job) | configs
    # Or each GPU kernel names its source, in a folder that is gone after the build, and equal kernels differ.
    os.environ.setdefault("TRITON_DISABLE_LINE_INFO", "1")
    # Inductor keeps tuning results under keys that do not name every setting, so no build may see another's.
    # Triton's keys are whole.
    with undocumented.empty_caches(job.folder, job.shared / "triton"), torch.no_grad():
        _compile(program, package, configs)
    with FileLock(job.shared / "packages.lock"):  # Builds may run side by side.
        _reuse_an_equal_package(package, job)
    dtypes = {name: str(tensor.dtype).removeprefix("torch.") for name, tensor in example.items()}
    spans = {name: span for name, span in job.spans.items() if name in example}
    cuda_graph = job.route.get(knobs.CUDA_GRAPH) == "on"
    return [package, settings.write(package, settings.Settings(dtypes, spans, cuda_graph, only_read))]


def _portable(job: Job) -> dict[str, str]:
    """Settings with which a package runs on every CPU of its target. Inductor's `-march=native` fits only this one.

    Inductor adds the flags of the vector instructions that it uses, which the target names.
    """
    from torch._inductor import config

    if not hasattr(config.cpp, "march"):
        job.notes.append("this PyTorch compiles for this very CPU, so another may lack an instruction; upgrade it")
        return {}
    if config.cpp.march is not None:  # The user has set TORCHINDUCTOR_CPP_MARCH.
        return {}
    if cpu_architecture() == "x86_64" and cpu.instruction_set():  # It has AVX2 at least.
        return {"cpp.march": "x86-64-v3"}
    return {"cpp.march": ""}


def _compile(program: Any, package: Path, configs: dict[str, Any]) -> None:
    try:
        torch._inductor.aoti_compile_and_package(program, package_path=str(package), inductor_configs=configs)
    except Exception as error:
        # PyTorch's message starts with pages of the compiler's command line, so show only the compiler's first error.
        # The text is read because the exception is private and comes wrapped in another. If the wording changes, the
        # build fails just the same, with the whole message.
        output = str(error).partition("C++ compile error")[2]
        cause = re.search(r"^\S+: (.*error: .*)", output, re.MULTILINE)
        if cause:
            raise RuntimeError(f"the C++ compiler failed: {cause[1]}") from None
        raise


def _require_compiler() -> None:
    from torch._inductor import config

    names = [name for name in config.cpp.cxx if name]
    if not any(map(shutil.which, names)):
        raise Problem(
            f"AOTInductor needs a C++ compiler, and {names[0]} was not found",
            "Install one, as with apt install g++, or name it in the variable CXX.",
        )


def _example(program: Any) -> dict[str, Any]:
    arguments, keywords = program.example_inputs or ([], {})
    if keywords or len(arguments) != 1 or not isinstance(arguments[0], dict):
        raise Problem(
            "the program in this .pt2 file does not take one dict of tensors",
            "Give the module itself as model=, or the compiled package as engine=.",
        )
    return arguments[0]


def _only_read(program: Any, names: list[str]) -> list[str]:
    """Those of the inputs, named in their order, that the program does not write to."""
    signature = program.run_decompositions({}).graph_signature  # Only the functional form lists its writes.
    written = set(signature.user_inputs_to_mutate.values())
    return [name for name, node in zip(names, signature.user_inputs, strict=True) if node not in written]


def _convert(program: Any, job: Job) -> None:
    """Give the program the route's precisions, and note each one that changes nothing."""
    by_group, by_module = {}, {}
    for group, modules in job.groups.items():
        value = job.route.get(f"-precision:{group}")
        if value:
            by_group[group] = value
            by_module.update(dict.fromkeys(modules, value))
    whole = job.route["-precision"]
    used = precision.convert(program, whole, by_module)
    unused = [f"-precision:{group}={value}" for group, value in by_group.items() if used.isdisjoint(job.groups[group])]
    if whole != "fp32" and not used:
        unused.append(f"-precision={whole}")
    job.notes.extend(f"{knob} left the graph unchanged, since it covers no product in fp32" for knob in unused)


def _reuse_an_equal_package(package: Path, job: Job) -> None:
    """Replace a package by an earlier one with the same generated code, if there is one.

    Two builds never have the same bytes, so without this an equal engine would be checked and timed twice.
    """
    code = undocumented.generated_code(package)
    precisions = sorted(item for item in job.route.items() if item[0].startswith("-precision"))
    model = job.model.stat()
    key = hashlib.sha256(f"{job.model} {model.st_size} {model.st_mtime_ns} {precisions}".encode() + b"".join(code))
    first = job.shared / "packages" / f"{key.hexdigest()}.pt2"
    if code and first.is_file():
        shutil.copyfile(first, package)
        first.touch()
        return
    files.copy(package, first)
    for old in sorted(first.parent.glob("*.pt2"), key=os.path.getmtime)[:-_MOST_KEPT]:
        old.unlink()
