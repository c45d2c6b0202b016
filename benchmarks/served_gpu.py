"""Does the tuned speed reach a service on a GPU? Each figure is a ratio of two times that were taken in turns.

    python benchmarks/served_gpu.py [generate] [llama] [tensorrt] [inductor] [shapes] [--keep FOLDER]

The weights are seeded. The bare loops use the exported engine through TensorRT's or PyTorch's own API, with none of our
code. With --keep, exports stay in that folder, and a later run only times them.
"""

from __future__ import annotations

import argparse
import functools
import inspect
import itertools
import json
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from pytest_gpt import Generate, Tolerance, load, tune
from pytest_gpt.core.files import machine_lock

PROMPT, NEW_TOKENS = 1024, 32
IMAGE = (3, 224, 224)
IN_A_ROW = 50
COPYING = "a bare graph that copies in and out"
"""The best bare loops read one fixed input and overwrite their output. This one keeps the promises of `load()`."""


def in_turns(sides: dict[str, Callable[[], object]], rounds: int, calls: int = 1) -> dict[str, float]:
    """Each side's median wall time in ms, until the device is idle. A side makes `calls` timed calls in each round."""
    from cuda.bindings.driver import cuCtxSynchronize

    times: dict[str, list[float]] = {name: [] for name in sides}
    with machine_lock(f"timing on GPU-{torch.cuda.get_device_properties(0).uuid}"):  # The lock that guards take.
        for _ in range(rounds):
            for name in random.sample(list(sides), len(sides)):
                side = sides[name]
                side()
                cuCtxSynchronize()
                for _ in range(calls):
                    start = time.perf_counter()
                    side()
                    cuCtxSynchronize()
                    times[name].append((time.perf_counter() - start) * 1e3)
    return {name: statistics.median(own) for name, own in times.items()}


def show(what: str, ms: float, other: str, other_ms: float, target: str = "") -> None:
    print(f"{what}: {ms:.3f} ms, {ms / other_ms:.3f}x {other} ({other_ms:.3f} ms) {target}", flush=True)


def tuned(folder: Path, **keywords: object) -> tuple[Path, float]:
    """An export and its `served_ms`."""
    figures = folder.with_suffix(".json")
    if not figures.exists():
        result = tune(**keywords)
        print(result, flush=True)
        result.export(folder)
        figures.write_text(json.dumps({"served_ms": result.served_ms, "route": str(result.route)}))
    kept = json.loads(figures.read_text())
    print(f"{folder.name} has the route {kept['route']}", flush=True)
    return folder, kept["served_ms"]


class BareTensorRT:
    def __init__(self, export: Path, own_graph: bool = False) -> None:
        """With `own_graph`, TensorRT-RTX captures a CUDA graph by itself."""
        from pytest_gpt.backends.trt import library

        library.current().is_quiet = True
        trt = library.current().trt
        self.runtime = trt.Runtime(library.current().logger)
        self.engine = self.runtime.deserialize_cuda_engine((export / "engine.engine").read_bytes())
        self.config = self.engine.create_runtime_config()
        if hasattr(trt, "CudaGraphStrategy"):
            eager = trt.DynamicShapesKernelSpecializationStrategy.EAGER
            self.config.dynamic_shapes_kernel_specialization_strategy = eager
            if own_graph:
                self.config.cuda_graph_strategy = trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
        self.context = self.engine.create_execution_context(self.config)
        self.stream = torch.cuda.Stream()
        self.names = [self.engine.get_tensor_name(index) for index in range(self.engine.num_io_tensors)]

    def bound(self, *tensors: torch.Tensor) -> Callable[[], object]:
        self.tensors = tensors
        for name, tensor in zip(self.names, tensors, strict=True):
            self.context.set_tensor_address(name, tensor.data_ptr())
        handle = self.stream.cuda_stream
        return lambda: self.context.execute_async_v3(handle)


def captured(work: Callable[[], object], stream: torch.cuda.Stream) -> torch.cuda.CUDAGraph:
    with torch.cuda.stream(stream):
        work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        graph.outputs = work()
    return graph


# One call


def resnet() -> torch.nn.Module:
    import torchvision

    torch.manual_seed(0)
    return torchvision.models.resnet18().eval()


def images(rows: int, seed: int = 0) -> torch.Tensor:
    return torch.randn(rows, *IMAGE, generator=torch.Generator().manual_seed(seed)).cuda()


def one_call(folder: Path, backend: str, bare_loops: Callable[[Path, torch.Tensor], dict]) -> None:
    x = images(1)
    export, served_ms = tuned(
        folder / backend,
        model=resnet(),
        data=[{"x": x}, {"x": images(1, seed=1)}],
        tolerance=Tolerance("cos", 1e-3),
        routes="-precision=fp16 -cuda:graph=on",
        backend=backend,
    )
    bare = bare_loops(export, x)
    with load(export, outputs="device") as on_device, load(export) as to_numpy:
        sides = {**bare, "ours": lambda: on_device(x=x)}
        waited = in_turns({**sides, "numpy": lambda: to_numpy(x=x)}, rounds=40, calls=25)
        queued = in_turns({name: repeated(side) for name, side in sides.items()}, rounds=20)
    queued = {name: ms / IN_A_ROW for name, ms in queued.items()}
    for how, times in (("each waited for", waited), (f"{IN_A_ROW} in a row", queued)):
        best = min(bare, key=times.__getitem__)
        show(f"ResNet-18 x1 on {backend}, device outputs, {how}", times["ours"], best, times[best], "[at most 1.1x]")
    show(f"ResNet-18 x1 on {backend}, device outputs, each waited for", waited["ours"], COPYING, waited[COPYING])
    show(f"served_ms of that call on {backend}", served_ms, "load()", waited["numpy"], "[0.9x to 1.1x]")


def repeated(call: Callable[[], object]) -> Callable[[], None]:
    def calls() -> None:
        for _ in range(IN_A_ROW):
            call()

    return calls


def tensorrt(folder: Path) -> None:
    def bare_loops(export: Path, x: torch.Tensor) -> dict[str, Callable[[], object]]:
        from cuda.bindings import driver

        y = torch.empty(1, 1000, device="cuda")
        request, answer = x.clone(), y.clone()
        for_graph = BareTensorRT(export)
        graph = captured(for_graph.bound(x, y), for_graph.stream)

        def replay() -> object:
            return driver.cuGraphLaunch(graph.raw_cuda_graph_exec(), for_graph.stream.cuda_stream)

        def replay_with_copies() -> None:
            stream = for_graph.stream.cuda_stream
            driver.cuMemcpyDtoDAsync(x.data_ptr(), request.data_ptr(), x.nbytes, stream)
            replay()
            driver.cuMemcpyDtoDAsync(answer.data_ptr(), y.data_ptr(), y.nbytes, stream)

        return {
            COPYING: replay_with_copies,
            "a bare enqueue": BareTensorRT(export).bound(x, y),
            "TensorRT's own graph": BareTensorRT(export, own_graph=True).bound(x, y),
            "a bare graph launch": replay,
        }

    one_call(folder, "tensorrt", bare_loops)


def inductor(folder: Path) -> None:
    def bare_loops(export: Path, x: torch.Tensor) -> dict[str, Callable[[], object]]:
        model = torch._inductor.aoti_load_package(str(export / "model.pt2"), run_single_threaded=True)
        graph = captured(lambda: model({"x": x}), torch.cuda.Stream())
        request = x.clone()

        def replay_with_copies() -> object:
            x.copy_(request)
            graph.replay()
            return [output.clone() for output in graph.outputs.values()]

        return {
            COPYING: replay_with_copies,
            "a bare call": lambda: model({"x": x}),
            "a bare graph replay": graph.replay,
        }

    one_call(folder, "inductor-cuda", bare_loops)


def shapes(folder: Path) -> None:
    common = {"model": resnet(), "tolerance": Tolerance("cos", 1e-3), "backend": "tensorrt"}
    ranged = [{"x": images(rows)} for rows in (1, 4, 8, 16, 32)]
    x = ranged[-1]["x"]
    as_graph = "-precision=fp16 -cuda:graph=on"
    fixed, _ = tuned(folder / "fixed", **common, data=[{"x": x}, {"x": images(32, seed=1)}], routes=as_graph)
    searches = {"general": as_graph, "busy": f"{as_graph} -shapes:busy=3", "auto": "auto -precision=[fp32|fp16]"}
    for name, routes in searches.items():
        export, _ = tuned(folder / name, **common, data=ranged, routes=routes)
        with load(export, outputs="device") as ours, load(fixed, outputs="device") as other:
            sides = {"ours": functools.partial(ours, x=x), "fixed": functools.partial(other, x=x)}
            times = in_turns(sides, rounds=20, calls=10)
        target = "[at most 1.05x]" if name == "auto" else ""
        show(f"ResNet-18 x32, built for 1 to 32 by {routes}", times["ours"], "the fixed engine", times["fixed"], target)


# A loop


def bare_decoder(export: Path, ids: np.ndarray, vocabulary: int) -> Callable[[], np.ndarray]:
    """The cache goes back and forth between two sets of buffers, and only the logits come to the host."""
    from cuda.bindings import driver

    bare = BareTensorRT(export)
    context, stream = bare.context, bare.stream.cuda_stream
    caches = [name for name in bare.names if f"output_{name}" in bare.names]
    _, heads, _, width = bare.engine.get_tensor_shape(caches[0])
    sets = torch.empty(2, len(caches), heads * ids.size * width, device="cuda")
    addresses = [[buffer.data_ptr() for buffer in one] for one in sets]
    tokens = torch.empty(PROMPT, dtype=torch.int64, device="cuda")
    logits = torch.empty(vocabulary, device="cuda")
    on_host = torch.empty(NEW_TOKENS, vocabulary).pin_memory()
    assert set(bare.names) == {"input_ids", "logits", *caches, *(f"output_{name}" for name in caches)}, bare.names
    context.set_tensor_address("input_ids", tokens.data_ptr())
    context.set_tensor_address("logits", logits.data_ptr())
    rows = [row.data_ptr() for row in on_host]

    def run(kept: object = (bare, sets)) -> np.ndarray:
        past = 0
        for step in range(NEW_TOKENS):
            new = ids[0, past : PROMPT + step]
            driver.cuMemcpyHtoDAsync(tokens.data_ptr(), new.ctypes.data, new.nbytes, stream)
            context.set_input_shape("input_ids", (1, new.size))
            for name, source, target in zip(caches, addresses[step % 2], addresses[1 - step % 2], strict=True):
                context.set_input_shape(name, (1, heads, past, width))
                context.set_tensor_address(name, source)
                context.set_tensor_address(f"output_{name}", target)
            context.execute_async_v3(stream)
            driver.cuMemcpyDtoHAsync(rows[step], logits.data_ptr(), logits.nbytes, stream)
            driver.cuStreamSynchronize(stream)
            past += new.size
        return on_host.numpy()

    return run


def seeded_llama() -> torch.nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    config = LlamaConfig(
        hidden_size=1024,
        intermediate_size=2816,
        num_hidden_layers=4,
        num_attention_heads=16,
        num_key_value_heads=8,
        vocab_size=8192,
    )
    return LlamaForCausalLM(config).eval()


def generate(folder: Path) -> None:
    """Stock `generate()` on both sides."""
    model, rng = seeded_llama(), np.random.default_rng(0)
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    prompts = {length: rng.integers(3, model.config.vocab_size, (1, length)) for length in (64, PROMPT)}
    export, _ = tuned(
        folder / "generate",
        model=model,
        run=Generate(**lengths),
        data=[{"input_ids": ids} for ids in prompts.values()],
        tolerance=Tolerance("kl", 0.01),
        routes="-precision=fp16",
        backend="tensorrt",
    )
    model = model.half().cuda()
    # An end token that is never written costs what a real one does. min_new_tokens adds work on the logits.
    never_ending = {"max_new_tokens": NEW_TOKENS, "eos_token_id": model.config.vocab_size, "pad_token_id": 0}
    with load(export) as engine:
        for (length, ids), keywords in itertools.product(prompts.items(), (never_ending, lengths)):
            prompt = torch.from_numpy(ids)
            sides = {
                "ours": functools.partial(engine.model.generate, prompt, **keywords),
                "eager": functools.partial(model.generate, prompt.cuda(), **keywords),
                "compiled": functools.partial(model.generate, prompt.cuda(), cache_implementation="static", **keywords),
            }
            assert all(side().shape[1] == length + NEW_TOKENS for side in sides.values())
            times = in_turns(sides, rounds=15)
            what = f"Llama, {length} + {NEW_TOKENS} tokens, engine.model.generate({', '.join(keywords)})"
            show(what, times["ours"], "compiled with a static cache", times["compiled"], "[under 1x]")
            show(what, times["ours"], "eager", times["eager"])


def llama(folder: Path) -> None:
    model = seeded_llama()
    config = model.config
    cache_name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"

    def decode(engine, sample):
        """The tokens are given, since a seeded model's choices are near ties."""
        ids, cache, logits = sample["ids"], None, []
        new = ids[:, :-NEW_TOKENS]
        for position in range(ids.shape[1] - NEW_TOKENS, ids.shape[1]):
            out = engine(input_ids=new, logits_to_keep=1, **{cache_name: cache})
            new, cache = ids[:, position : position + 1], out[cache_name]
            logits.append(out["logits"][0, 0])
        return {"logits": np.array(logits)}

    rng = np.random.default_rng(0)
    data = [{"ids": rng.integers(3, config.vocab_size, (1, PROMPT + NEW_TOKENS + more))} for more in (0, 1)]
    export, served_ms = tuned(
        folder / "llama",
        model=model,
        run=decode,
        data=data,
        tolerance=Tolerance("kl", 0.01),
        routes="-precision=fp16",
        backend="tensorrt",
    )
    bare = bare_decoder(export, data[0]["ids"], config.vocab_size)
    model = model.half().cuda()
    prompt = torch.from_numpy(data[0]["ids"][:, :PROMPT]).cuda()
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}

    def generate() -> object:
        return model.generate(prompt, do_sample=False, cache_implementation="static", **lengths)

    with load(export) as engine:
        assert np.array_equal(decode(engine, data[0])["logits"], bare()), "the bare loop gives other logits"
        generate()
        times = in_turns({"ours": lambda: decode(engine, data[0]), "bare": bare, "generate": generate}, rounds=15)
    what = f"Llama, {PROMPT} + {NEW_TOKENS} tokens, through load()"
    show(what, times["ours"], "the bare resident loop", times["bare"], "[at most 1.25x]")
    show("Compiled generate() with a static cache", times["generate"], "load()", times["ours"], "[at least 1.5x]")
    show("served_ms of that loop", served_ms, "load()", times["ours"], "[0.9x to 1.1x]")


def main() -> None:
    parts = {part.__name__: part for part in (generate, llama, tensorrt, inductor, shapes)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    parser.add_argument("--keep", type=Path)
    arguments = parser.parse_args()
    print(torch.cuda.get_device_name(0))
    with tempfile.TemporaryDirectory() as temporary:
        folder = arguments.keep or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        for name in arguments.parts or parts:
            parts[name](folder)


if __name__ == "__main__":
    main()
