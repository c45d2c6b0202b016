"""What real data folders hold besides samples."""

import base64
import io
import json
import os
import sys

import numpy as np
import pytest

from pytest_gpt.core.problem import Problem
from pytest_gpt.data.paths import Paths
from pytest_gpt.data.sources import SampleSource

FORMS = ["data", "data/", "data/*", "data/**", "data/**/*", "data/**/*.npz", "data/**/**/*.npz", "data/*/*", "data/*/"]


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number, name in enumerate(["data/0", "data/a/1", "data/b/2", "data/b/c/3", "other/4"]):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        np.savez(name, x=number)

    def samples(declared):
        source = SampleSource("data", declared, Paths(tmp_path, tmp_path, tmp_path))
        return [(file, np.asarray(values["x"]).tolist()) for file, values in source]

    return samples


def test_files_that_are_no_samples_change_nothing(read, tmp_path):
    before = [read(form) for form in FORMS]
    assert [[x for _, x in found] for found in before] == [[0, 1, 2, 3]] * 7 + [[1, 2, 3]] * 2
    for folder in ("data", "data/b"):
        names = ["Thumbs.db", "desktop.ini", ".DS_Store", "._0.npz", "README", "0.npz~", "Icon\r", "notes/a.md"]
        for name in (*names, "__MACOSX/._0.npz", "@eaDir/0.npz", "$RECYCLE.BIN/0.npz"):
            (tmp_path / folder / name).parent.mkdir(exist_ok=True)
            (tmp_path / folder / name).write_text("no sample")
    assert [read(form) for form in FORMS] == before
    for form in ("data/README", "data/*.db", "data/[Rn]*"):
        with pytest.raises(Problem, match="is not in a known format"):
            read(form)


@pytest.mark.parametrize(
    "links",
    [
        {"data/here": ".", "data/again": "."},
        {"data/up": "..", "data/b/c/top": "../.."},
        {"data/a/b": "../b", "data/b/a": "../a"},
        {"data/A": "b"},
        {"data/self": "self", "data/ping": "pong", "data/pong": "ping", "data/gone.md": "nowhere"},
    ],
)
def test_links_that_lead_to_nothing_new_change_nothing(read, links):
    before = [read(form) for form in FORMS]
    for link, target in links.items():
        os.symlink(target, link)
    for form, expected in zip(FORMS, before, strict=True):
        assert sorted(x for _, x in read(form)) == [x for _, x in expected], form
    assert read("data") == before[0]


def test_a_link_to_more_samples_is_followed_once(read):
    for link, target in {"data/d": "../other", "data/e": "../other", "other/back": "../data"}.items():
        os.symlink(target, link)
    for form in FORMS[:7]:
        assert [x for _, x in read(form)] == [0, 1, 2, 3, 4], form


@pytest.mark.parametrize(("link", "target"), [("9.npz", "gone"), ("9.npy", "9.npy"), ("more", "../unmounted")])
def test_a_broken_link_that_may_stand_for_samples_is_named(read, link, target):
    os.symlink(target, f"data/{link}")
    for form in ("data", "data/*", "data/**", f"data/{link}"):
        with pytest.raises(Problem, match=f"data/{link} is a broken link to {target}"):
            read(form)


def save_as_polygraphy(content):
    with open("inputs.json", "w") as file:
        json.dump([{"x": {"tensor": base64.b64encode(content).decode(), "polygraphy_class": "Tensor"}}], file)


def test_polygraphys_torch_tensors_are_read_and_other_pickles_are_not(read, monkeypatch):
    torch = pytest.importorskip("torch")

    def saved(value):
        torch.save(value, stream := io.BytesIO())
        return stream.getvalue()

    class Active:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    for dtype in (torch.float32, torch.bfloat16):
        save_as_polygraphy(saved(torch.tensor([[1.0, 2.0]], dtype=dtype, requires_grad=True).T))
        assert read("inputs.json") == [("inputs.json", [[1], [2]])]
    faults = {
        saved(Active()): "could run code",
        saved([1]): "a list in place",
        saved(torch.ones(9))[:99]: "not a valid",
    }
    for content, words in faults.items():
        save_as_polygraphy(content)
        with pytest.raises(Problem, match=f"inputs.json .*{words}"):
            read("inputs.json")
    assert not os.path.exists("ran")
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.5.1"))
    with pytest.raises(Problem, match="cannot load safely"):
        read("inputs.json")


def test_torch_tensors_without_torch(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    save_as_polygraphy(b"")
    with pytest.raises(Problem, match=r"inputs\.json holds PyTorch tensors, and PyTorch is not installed"):
        read("inputs.json")


NESTED = [
    {"prompt": [{"role": "user", "content": "Héllo\u2028"}], "answers": {"text": ["Paris"], "start": [3]}},
    {"audio": {"array": [0.5, 0.25], "sampling_rate": 16000}, "notes": {"tensor": "a word"}, "label": None},
]


def test_json_and_json_lines_give_nested_values_as_a_list_does(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(NESTED))
    lines = "".join(json.dumps(sample, ensure_ascii=False) + "\r\n\n" for sample in NESTED)
    (tmp_path / "a.jsonl").write_bytes(lines.encode("utf-8-sig"))
    for declared in (NESTED, "a.json", "a.jsonl"):
        assert [values for _, values in SampleSource("data", declared, Paths(tmp_path, tmp_path, tmp_path))] == NESTED


@pytest.mark.parametrize(("line", "words"), [('{"x": ', "has no JSON on line 2"), ("[1]", "has no object on line 2")])
def test_a_bad_json_line_is_named(read, tmp_path, line, words):
    (tmp_path / "a.jsonl").write_text(f'{{"x": 1}}\n{line}\n')
    with pytest.raises(Problem, match=words):
        read("a.jsonl")
