"""A module's identity follows its outputs. These need no export, since the engine is given."""

import numpy as np
import pytest

from pytest_gpt.guard.modes import TUNE

from fake import engine_file, sample

torch = pytest.importorskip("torch")
GAIN = {"student": 1.0, "teacher": 1.0}


class Net(torch.nn.Module):
    def __init__(self, role="teacher"):
        super().__init__()
        self.role, self.calls = role, 0
        self.one = torch.nn.Parameter(torch.ones(1, dtype=torch.float64))

    def forward(self, x):
        self.calls += 1
        if not hasattr(self, "table"):
            self.register_buffer("table", torch.zeros(len(x), 1))
        return {"y": x * self.one * GAIN[self.role] + self.table}


class Running(Net):
    def forward(self, x):
        outputs = super().forward(x)
        self.table += 5
        return outputs


class Noisy(Net):
    def forward(self, x):
        return super().forward(torch.nn.functional.dropout(x))


@pytest.fixture
def lab(lab):
    lab.declare(engine=engine_file(lab.path / "own.fake"))
    lab.script.formats = ("none",)
    return lab


@pytest.mark.parametrize("gain", [-1, 1.02])
@pytest.mark.parametrize(
    ("keywords", "role"),
    [
        ({"model": Net}, "teacher"),
        ({"model": Net, "data": [{**sample(n), "y": sample(n)["x"]} for n in (1, 2)]}, "teacher"),
        ({"model": {"teacher": Net, "student": lambda: Net("student")}}, "student"),
    ],
    ids=["the reference", "supplied references", "another variant"],
)
def test_a_change_through_a_helper_is_stale(lab, monkeypatch, keywords, role, gain):
    lab.pinned(**keywords)
    monkeypatch.setitem(GAIN, role, 1 + 1e-6)
    lab.run().passes()
    monkeypatch.setitem(GAIN, role, gain)
    lab.run().fails("stale", "Net gives other outputs")


def test_what_earlier_calls_left_in_a_module_and_the_order_of_samples_are_no_change(lab):
    used = Net()
    used(torch.zeros(16, 1))
    lab.pinned(model=used)
    lab.declare(model=Net(), data=[sample(2), sample(1)])
    assert lab.run().passes().changed == []


@pytest.mark.parametrize(("kind", "words"), [(Running, "writes to the buffer table"), (Noisy, "draws random numbers")])
def test_state_and_dropout_are_named(lab, kind, words):
    lab.declare(model=kind)
    lab.run(TUNE).fails("nondeterministic", words, "Make the model repeat")


def test_samples_of_several_shapes_in_another_order_are_no_change(lab):
    samples = [{"x": np.arange(9.0, 9 + rows)[:, None]} for rows in (16, 4)]
    lab.pinned(data=samples)
    lab.declare(data=samples[::-1])
    lab.run().passes()
