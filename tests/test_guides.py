"""Each guide's own code and commands, on tiny models under the guides' names; and the manual's links."""

import json
import re
import runpy
import shlex
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from pytest_gpt import cli

ROOT = Path(__file__).parents[1]
GUIDES = ROOT / "docs/guides"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("example_project/**/*.md")]
SHORT = "--trt-budget=0.01"
TEXTS = [" ".join(f"w{word}" for word in range(5 + row, 7 + row + row % 5)) for row in range(24)]


def run_pytest(*flags):
    """Without pytester, which would forget the native modules that a run imports. Returns its status and its guard."""
    status = pytest.main([*flags, "--trt-json=record.json", "--import-mode=importlib", "-p", "no:hypothesispytest"])
    for path in Path().glob("test_*.py"):
        sys.modules.pop(path.stem, None)
    return status, next(iter(json.loads(Path("record.json").read_text())["guards"]), None)


def follow(guide, *more_flags, until=None):
    """Save each block that starts with a file's name, and run each line of a shell block. Returns each run's guard."""
    guards = []
    for kind, code in re.findall(r"```(\w+)\n(.*?)```", (GUIDES / f"{guide}.md").read_text("utf-8"), re.DOTALL):
        named = re.match(r"# (\w+\.py)\n", code)
        if named:
            Path(named[1]).write_text(code)
        for line in code.splitlines() if kind == "sh" else []:
            program, *words = shlex.split(line, comments=True)
            if program == "pytest":
                status, guard = run_pytest(*words, *more_flags)
                assert status == line.endswith("# fails"), line
                guards.append(guard)
            elif program == "pytest-gpt":
                assert cli.main([*words, *["--budget=0.01"] * (words[0] == "tune")]) == 0
            elif program == "python":
                with mock.patch.object(sys, "argv", words):
                    runpy.run_path(words[0])
            else:
                text, _, file = words
                Path(file).write_text(f"{Path(file).read_text()}{text}\n")
            if until and line.startswith(until):
                return guards
    return guards


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    for name in ("CI", "GITHUB_ACTIONS", "PYTEST_XDIST_WORKER"):
        monkeypatch.delenv(name, raising=False)


def test_an_onnx_file_then_serving_and_ci(capsys):
    *_, stale, accepted = follow("onnx-file", SHORT)
    assert stale["message"].startswith("stale: the pin no longer matches: model (model.onnx) changed")
    assert accepted["accepted"]
    follow("serving")
    assert "(4, 1024)" in capsys.readouterr().out
    assert Path("models/model/config.pbtxt").exists()
    assert [guard["verdict"] for guard in follow("ci", SHORT)] == ["ok"] * 3


@pytest.mark.parametrize("guide", ["own-engine", "tensorrt"])
def test_a_guide_that_starts_from_an_onnx_file(guide):
    follow("onnx-file", until="python")
    update, check = follow(guide)
    assert (update["pin_written"], check["from_pin"]) == (True, True)


def test_a_top_k_kernel(capsys):
    follow("topk")
    assert "2 passed" in capsys.readouterr().out


@pytest.fixture
def tiny():
    pytest.importorskip("pandas")
    pytest.importorskip("onnxscript")
    pytest.importorskip("transformers")
    import tiny

    return tiny


def save(name, *things):
    for thing in things:
        thing.save_pretrained(name)


def test_an_encoder_from_a_table(tiny, capsys):
    config = tiny.hf.BertConfig(
        vocab_size=tiny.WORDS, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16
    )
    save("sentence-transformers/all-MiniLM-L6-v2", tiny.hf.BertModel(config), tiny.tokenizer())
    Path("texts.csv").write_text("\n".join(["text", *TEXTS, ""]))
    _, red, renewed = follow("encoder", SHORT)
    assert (red["verdict"], renewed["pin_written"]) == ("stale", True)
    assert "(1, 4, 16)" in capsys.readouterr().out


def test_a_chat_model(tiny, capsys):
    save("HuggingFaceTB/SmolLM2-135M-Instruct", tiny.model("llama", max_position_embeddings=99), tiny.tokenizer())
    Path("prompts.txt").write_text("\n".join(TEXTS[:8]))
    (update,) = follow("chat", SHORT)
    assert sorted(update["budgets"]) == ["decode", "prefill"]
    assert "'role': 'assistant'" in capsys.readouterr().out


def test_speech(tiny, capsys):
    pytest.importorskip("jiwer")
    wavfile = pytest.importorskip("scipy.io.wavfile")
    model = tiny.model("whisper", init_std=1.0, max_source_positions=50)
    features = tiny.hf.WhisperFeatureExtractor(feature_size=8, chunk_length=1)
    processor = tiny.hf.WhisperProcessor(features, tiny.tokenizer())
    save("openai/whisper-tiny", model, processor)
    lines = ["file,said"]
    for index in range(4):
        wave = (9000 * np.sin(np.arange(8000) * (0.1 + 0.7 * index))).astype(np.int16)
        wavfile.write(f"{index}.wav", 16000, wave)
        tokens = model.generate(**processor(wave / 32768, sampling_rate=16000, return_tensors="pt"), max_new_tokens=48)
        lines.append(f"{index}.wav,{processor.batch_decode(tokens, skip_special_tokens=True)[0]}")
    Path("clips.csv").write_text("\n".join(lines))
    (update,) = follow("speech", SHORT)
    assert update["scores"][0]["score"] < 0.1
    assert lines[1].split(",")[1] in capsys.readouterr().out


def test_every_link_leads_somewhere():
    def prose(page):
        return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)

    def anchors(page):
        titles = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
        return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}

    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, path, anchor))
    assert broken == []
