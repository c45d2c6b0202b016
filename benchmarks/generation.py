"""Whole generations through `engine.model`, beside PyTorch and ONNX Runtime GenAI. Every side has one thread.

    python benchmarks/generation.py [tokens] [chat] [speech] [text] [--keep FOLDER]

tokens: in fp32, does `engine.model.generate` give PyTorch's tokens?
chat:   SmolLM2 under three tolerances, against both peers, with each side's KL on texts that no search has seen.
speech: whisper-tiny against PyTorch, with its word error rate.
text:   flan-t5-small against PyTorch, with its chrF.

With --keep, exports stay in that folder, and a later run only times them.
"""

from __future__ import annotations

import argparse
import functools
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import transformers as hf

from pytest_gpt import Generate, Score, Tolerance, load, tune
from pytest_gpt.backends import cpu
from pytest_gpt.limits.accuracy.metrics import loss

sys.path.insert(0, str(Path(__file__).parents[1] / "example_project/pretrained"))
import samples

CHAT, WHISPER, FLAN = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai/whisper-tiny", "google/flan-t5-small"
KINDS = {
    CHAT: hf.AutoModelForCausalLM,
    "distilbert/distilgpt2": hf.AutoModelForCausalLM,
    FLAN: hf.AutoModelForSeq2SeqLM,
    WHISPER: hf.AutoModelForSpeechSeq2Seq,
}
ONE_THREAD = "auto -ort:intra_op_num_threads=1"
NEW_TOKENS = 32
TOLERANCES = 0.01, 0.05, 0.15
ROUNDS = {64: 15, 2000: 3}
"""By the prompt's length."""


@functools.cache
def source(name: str) -> torch.nn.Module:
    return KINDS[name].from_pretrained(name, dtype=torch.float32)


def tuned(folder: Path, name: str, **keywords: object) -> Path:
    if not folder.exists():
        start = time.perf_counter()
        result = tune(model=source(name), **keywords)
        result.export(folder)
        print(f"{folder.name}: {len(result.trials)} routes in {time.perf_counter() - start:.0f} s", flush=True)
    print(f"{folder.name} has the route {json.loads((folder / 'pin.json').read_text())['route']}", flush=True)
    return folder


def in_turns(sides: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Each side's median wall time in seconds."""
    times: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(rounds):
        for name in random.sample(list(sides), len(sides)):
            start = time.perf_counter()
            sides[name]()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(own) for name, own in times.items()}


def tokens(folder: Path) -> None:
    for name in KINDS:
        if name == WHISPER:
            data = samples.recordings()[:4]
        else:
            data = [{"prompt": line} for line in samples.lines("prompts.txt")[:4]]
        run, tolerance = Generate(name, max_new_tokens=8), Tolerance("kl", 1e-6)
        export = folder / f"fp32 {name.partition('/')[2]}"
        with load(
            tuned(export, name, run=run, data=data, tolerance=tolerance, routes="-graph:cache_in_place=on")
        ) as engine:
            if name == WHISPER:
                waves = [sample["audio"] for sample in samples.recordings()[4:7]]
                encode = functools.partial(engine.processor, sampling_rate=16000, return_tensors="pt")
                one, batch = encode(waves[:1]), encode(waves)
            else:
                texts = samples.lines("prompts.txt")[-3:]
                one, batch = (engine.processor(own, padding=True, return_tensors="pt") for own in (texts[:1], texts))
            ways = {
                "greedy": (one, {}),
                "sampling": (one, {"do_sample": True, "temperature": 1.0}),
                "beams": (one, {"num_beams": 3}),
                "a padded batch": (batch, {}),
            }
            for way, (inputs, keywords) in ways.items():
                written = []
                for model in (source(name), engine.model):
                    torch.manual_seed(0)
                    written.append(model.generate(**inputs, **keywords, max_new_tokens=24))
                print(f"{name}, {way}: {'equal' if torch.equal(*written) else 'DIFFERENT'}", flush=True)


class Transformers:
    """PyTorch's model or `engine.model`. It is given an end token that it never writes, so each side writes as many."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.model = model

    def generate(self, prompt: np.ndarray) -> np.ndarray:
        never = self.model.config.vocab_size - 1
        written = self.model.generate(torch.tensor(prompt)[None], max_new_tokens=NEW_TOKENS, eos_token_id=never)
        assert written.shape[1] == len(prompt) + NEW_TOKENS
        return written[0, len(prompt) :].numpy()

    @torch.no_grad()
    def logits_along(self, prompt: np.ndarray, following: np.ndarray) -> np.ndarray:
        cache, rows = hf.DynamicCache(), []
        for new in (prompt, *following[:-1, None]):
            rows.append(self.model(torch.tensor(new)[None], cache=cache, logits_to_keep=1).logits[0, 0].numpy())
        return np.array(rows)


class GenAI:
    def __init__(self, folder: Path, precision: str) -> None:
        import onnxruntime_genai

        self.library = onnxruntime_genai
        if not folder.exists():
            builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-m", CHAT, "-e", "cpu"]
            options = ["-p", precision, "-o", folder, "-c", folder / "cache", "--extra_options", "hf_token=false"]
            subprocess.run([*builder, *options], check=True, capture_output=True)
        config = onnxruntime_genai.Config(str(folder))
        config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": 1}}}}))
        self.model = onnxruntime_genai.Model(config)

    def _generator(self, prompt: np.ndarray) -> object:
        settings = self.library.GeneratorParams(self.model)
        length = len(prompt) + NEW_TOKENS
        settings.set_search_options(max_length=length, min_length=length, do_sample=False)
        generator = self.library.Generator(self.model, settings)
        generator.append_tokens(prompt)
        return generator

    def generate(self, prompt: np.ndarray) -> np.ndarray:
        generator = self._generator(prompt)
        while not generator.is_done():
            generator.generate_next_token()
        return generator.get_sequence(0)[len(prompt) :]

    def logits_along(self, prompt: np.ndarray, following: np.ndarray) -> np.ndarray:
        generator = self._generator(prompt)
        rows = [np.array(generator.get_logits()).ravel()]
        for token in following[:-1, None]:
            generator.append_tokens(token)
            rows.append(np.array(generator.get_logits()).ravel())
        return np.array(rows)


def chat(folder: Path) -> None:
    chats, tokenizer = samples.chats(), hf.AutoTokenizer.from_pretrained(CHAT)
    common = {"run": Generate(CHAT, max_new_tokens=NEW_TOKENS), "data": chats[:12], "holdout": chats[12:16]}
    exports = {
        f"ours under {limit}": tuned(
            folder / f"chat {limit}", CHAT, **common, tolerance=Tolerance("kl", limit), routes=ONE_THREAD
        )
        for limit in TOLERANCES
    }
    pytorch = Transformers(source(CHAT))
    sides = {f"GenAI {precision}": GenAI(folder / f"genai {precision}", precision) for precision in ("int8", "int4")}
    sides |= {name: Transformers(load(export).model) for name, export in exports.items()}

    prose = " ".join(
        line.rpartition("\t")[2]
        for name in ("sentences.txt", "reviews.tsv", "translations.tsv", "prompts.txt")
        for line in samples.lines(name)
    )
    prompts = {length: np.resize(tokenizer.encode(prose), length) for length in ROUNDS}
    unseen = [tokenizer.apply_chat_template(one["prompt"], add_generation_prompt=True).input_ids for one in chats[16:]]
    losses: dict[str, list[float]] = {name: [] for name in sides}
    for prompt in (*map(np.array, unseen), *prompts.values()):
        following = pytorch.generate(prompt)
        expected = pytorch.logits_along(prompt, following)
        for name, side in sides.items():
            losses[name].append(loss("kl", side.logits_along(prompt, following), expected))
    for name, (*of_chats, short, long) in losses.items():
        of_prose = f"{short:.4f} and {long:.4f} on the timed prompts"
        print(f"{name}: KL {np.mean(of_chats):.4f} on {len(unseen)} chats, at most {max(of_chats):.4f}; {of_prose}")

    for length, rounds in ROUNDS.items():
        every = {"PyTorch": pytorch, **sides}
        times = in_turns(
            {name: functools.partial(side.generate, prompts[length]) for name, side in every.items()}, rounds
        )
        rival = min("PyTorch", "GenAI int8", key=times.__getitem__)
        for name, seconds in times.items():
            ratios = f"{times[rival] / seconds:.2f}x {rival}, {times['GenAI int4'] / seconds:.2f}x GenAI int4"
            print(f"{length} + {NEW_TOKENS} tokens, {name}: {seconds:.3f} s, {ratios}", flush=True)


def against_pytorch(export: Path, name: str, run: Generate, unseen: list[dict], metric: Callable, truth: str) -> None:
    with load(export) as engine:
        engines = {"PyTorch": argparse.Namespace(model=source(name), processor=engine.processor), "ours": engine}
        texts = {}

        def write(side: str) -> None:
            texts[side] = [run(engines[side], sample)["text"] for sample in unseen]

        times = in_turns({side: functools.partial(write, side) for side in engines}, rounds=3)
    for side, seconds in times.items():
        score = metric([sample[truth] for sample in unseen], texts[side])
        speed = f"{seconds / len(unseen):.3f} s a sample, {times['PyTorch'] / seconds:.2f}x PyTorch"
        print(f"{name}, {side}: {speed}; {metric.__name__} {score:.4g} on {len(unseen)} unseen samples", flush=True)


def speech(folder: Path) -> None:
    from jiwer import wer

    run = Generate(WHISPER, language="en", max_new_tokens=48)
    score = Score(wer, on="text", truth="said", max_drop=0.02, lower_is_better=True)
    export = tuned(folder / "speech", WHISPER, run=run, data=samples.recordings(), tolerance=score, routes=ONE_THREAD)
    unseen = [{"audio": samples.spoken(line), "said": line} for line in samples.lines("sentences.txt")[24:]]
    against_pytorch(export, WHISPER, run, unseen, wer, "said")


def text(folder: Path) -> None:
    from sacrebleu import corpus_chrf

    def chrf(truth: list[str], predicted: list[str]) -> float:
        return corpus_chrf(predicted, [truth]).score

    run, data = Generate(FLAN, max_new_tokens=32), samples.translations()
    tolerance = [Tolerance("kl", 0.02), Score(chrf, on="text", truth="german", max_drop=1.0)]
    export = tuned(folder / "text", FLAN, run=run, data=data[::2], tolerance=tolerance, routes=ONE_THREAD, budget=240)
    against_pytorch(export, FLAN, run, data[1::2], chrf, "german")


def main() -> None:
    parts = {part.__name__: part for part in (tokens, chat, speech, text)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    parser.add_argument("--keep", type=Path)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    print(cpu.model())
    with tempfile.TemporaryDirectory() as temporary:
        folder = arguments.keep or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        for name in arguments.parts or parts:
            parts[name](folder)


if __name__ == "__main__":
    main()
