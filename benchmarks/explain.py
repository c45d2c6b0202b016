"""How often an explanation puts a planted fault first, on pretrained models with ONNX Runtime on one thread.

Each fault is in a layer that is drawn at random, and goes through a guard with a pin. With `time`, MiniLM's
explanation is timed against its automatic search instead.
"""

from __future__ import annotations

import argparse
import dataclasses
import itertools
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import onnx
import workloads
from explain_faults import Planting, products, stored_in_fp16, unfusable

from pytest_gpt import GuardFailed, Tolerance, tune
from pytest_gpt.core.job import Job
from pytest_gpt.core.progress import Progress
from pytest_gpt.core.routes import Route
from pytest_gpt.core.verdicts import Outcome
from pytest_gpt.guard import modes
from pytest_gpt.guard.guard import Guard
from pytest_gpt.guard.record import Record
from pytest_gpt.guard.runtimes import Runtimes
from pytest_gpt.guard.settings import Settings
from pytest_gpt.models import layers
from pytest_gpt.store.arrays import write_archive
from pytest_gpt.worker.server import Server

ONE_THREAD = workloads.ONE_THREAD
Found = Iterator[tuple[str, Record]]
"""The layer with the fault, and what the guard found."""


def minilm(folder: Path) -> tuple[dict, str]:
    """One sample is of 128 tokens, so that the products take most of the time."""
    keywords = workloads.minilm()
    joined = {name: np.hstack([one[name] for one in keywords["data"]])[:, :128] for name in keywords["data"][0]}
    tolerance = Tolerance("cos", 0.05, on=workloads.mean_pooled)
    return {"model": keywords["model"], "data": [joined], "tolerance": tolerance}, "-precision=int8"


def resnet18(folder: Path) -> tuple[dict, str]:
    import torch
    from transformers import AutoModelForImageClassification

    data, path = workloads.photographs()[:2], folder / "resnet.onnx"
    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-18").eval()
    example = (torch.from_numpy(data[0]["pixel_values"]).float(),)
    torch.onnx.export(model, example, path, input_names=["pixel_values"], output_names=["logits"], dynamo=False)
    return {"model": str(path), "data": data, "tolerance": Tolerance("cos", 0.05)}, "-precision=int8 -int8:mode=static"


class Project:
    def __init__(self, name: str, folder: Path, seed: int) -> None:
        self._keywords, int8 = {"minilm": minilm, "resnet18": resnet18}[name](folder)
        self._keywords["backend"] = "onnxruntime"
        self._int8, self._folder = f"{ONE_THREAD} {int8}", folder
        self._model, self._rng = onnx.load(self._keywords["model"]), np.random.default_rng(seed)
        self._settings = Settings(modes.UPDATE, folder, folder / "pins")
        self.runtimes = Runtimes(self._settings)

    def outlier(self) -> Found:
        self._pin(routes=self._int8)
        for layer in self._drawn():
            model = Planting(self._model, layer).outlier(10 ** self._rng.uniform(1.7, 2.7), self._rng)
            yield layer, self._run(modes.REPLAY, model=model, routes=self._int8)

    def overflow(self) -> Found:
        self._pin(engine=self._saved(stored_in_fp16(self._model)))
        for layer in self._drawn():
            model = Planting(self._model, layer).large_product(10 ** self._rng.uniform(5.5, 7))
            yield layer, self._run(modes.REPLAY, model=model, engine=self._saved(stored_in_fp16(model)))

    def fp32(self) -> Found:
        self._pin(routes=self._int8)
        for layer in self._drawn():
            engine = self._built(self._model, f"{self._int8} {layers.knob(layer)}=fp32")
            yield layer, self._unraced(engine)

    def fusion(self) -> Found:
        return self._rebuilt(ONE_THREAD, Planting.lost_fusion, [*unfusable(self._model.graph)])

    def wider(self) -> Found:
        return self._rebuilt(self._int8, Planting.wider, products(self._model))

    def _rebuilt(self, route: str, plant: Callable[[Planting], onnx.ModelProto], among: list[str]) -> Found:
        """The guard's model stays as it was, so nothing but the engines shows the fault."""
        self._pin(routes=route)
        for layer in self._drawn(among):
            yield layer, self._unraced(self._built(plant(Planting(self._model, layer)), route))

    def _unraced(self, engine: str) -> Record:
        """A limit on the size ends the guard before its races, which take most of the time and explain nothing."""
        return self._run(modes.REPLAY, engine=engine, max_engine_mb=0.001)

    def _drawn(self, among: list[str] | None = None) -> list[str]:
        return list(map(str, self._rng.permutation(among or products(self._model))))

    def _saved(self, model: onnx.ModelProto) -> str:
        onnx.save(model, self._folder / "engine.onnx")
        return "engine.onnx"

    def _built(self, model: onnx.ModelProto, route: str) -> str:
        """As a user would, outside the guard."""
        with tempfile.TemporaryDirectory() as name:
            folder, samples = Path(name), Path(name, "samples.zip")
            onnx.save(model, folder / "model.onnx")
            write_archive(samples, ((f"data/{index}", one) for index, one in enumerate(self._keywords["data"])))
            job = Job(folder / "model.onnx", Route.parse(route), {}, {}, [samples], folder, folder)
            return str(
                shutil.copy(
                    self.runtimes.worker("onnxruntime").ask(Server.build, job).paths[0], self._folder / "engine.onnx"
                )
            )

    def _pin(self, **keywords: object) -> None:
        shutil.rmtree(self._folder / "pins", ignore_errors=True)
        record = self._run(modes.UPDATE, **keywords)
        assert record.pin_written, record

    def _run(self, mode: modes.Mode, **keywords: object) -> Record:
        settings = dataclasses.replace(self._settings, mode=mode, explain=() if mode.pins else tuple(Outcome))
        with ExitStack() as stack:
            guard = Guard("test.py::test", settings, self.runtimes, Progress(), stack)
            return guard.run({**self._keywords, **keywords}, self._folder).committed().record


FAULTS = {"accuracy": ("outlier", "overflow"), "speed": ("fp32", "fusion", "wider")}


def places(name: str, kinds: list[str], count: int, seed: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        project = Project(name, Path(folder), seed)
        with closing(project.runtimes):
            for kind in kinds:
                found = [_place(kind, *one) for one in itertools.islice(getattr(project, kind)(), count)]
                first, three = (sum(place <= most for place in found) for most in (1, 3))
                print(
                    f"{name}, {kind}: of {len(found)}, first in {first} and in the first three in {three}", flush=True
                )


def _place(kind: str, layer: str, record: Record) -> float:
    found = record.explanation
    assert found is not None
    if kind in FAULTS["accuracy"]:
        ranked = [one.name for one in found.layers]
        said = f"restored {found.remedy.restored}" if found.remedy else str(found.overflow or "")
    else:
        ranked = [one.layer for one in found.operators]
        said = "; ".join(f"{one.name} {one.extra_ms:+.3f} ms, {one.change}" for one in found.operators[:2])
        said += f"; explained {found.explained}"
    place = ranked.index(layer) + 1 if layer in ranked else np.inf
    print(f"  {place:>3}  {record.verdict:<11} {layer}: {said}", flush=True)
    return place


def cost() -> None:
    keywords = {**workloads.minilm(), "groups": None, "search": None}
    start = time.perf_counter()
    winner = tune(**{**keywords, "routes": f"auto {ONE_THREAD}"})
    search = time.perf_counter() - start
    print(f"auto: {search:.1f} s, {len(winner.trials)} routes")
    results = {"its winner": winner}
    try:
        tune(**{**keywords, "routes": f"{ONE_THREAD} -precision=int8"})
    except GuardFailed as failure:
        results["all int8, which is inaccurate"] = failure.result
    for label, result in results.items():
        start = time.perf_counter()
        explanation = result.explain()
        seconds = time.perf_counter() - start
        print(f"{explanation}\nexplaining {label}: {seconds:.1f} s, {seconds / search:.0%} of the search")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("minilm", "resnet18", "time"))
    parser.add_argument("--kinds", nargs="+", default=[*FAULTS["accuracy"], *FAULTS["speed"]])
    parser.add_argument("--count", type=int, default=13, help="faults of each kind")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    if given.what == "time":
        cost()
    else:
        places(given.what, given.kinds, given.count, given.seed)


if __name__ == "__main__":
    main()
