"""A module that writes to an argument or to itself is followed, or refused by that name."""

import copy
import dataclasses
import threading

import numpy as np
import pytest

from pytest_gpt import GuardFailed, Tolerance, load, tune

from support import ONE_THREAD

torch = pytest.importorskip("torch")
pytest.importorskip("onnxscript")

COMMON = {"tolerance": Tolerance("lInf", 1e-4), "routes": ONE_THREAD, "backend": "onnxruntime"}
DATA = [{"x": np.random.default_rng(seed).normal(size=(2, 4)).astype("f")} for seed in range(3)]
X = DATA[0]["x"]


def module(forward, **attributes):
    net = type("Net", (torch.nn.Module,), {"forward": forward})()
    for name, value in attributes.items():
        setattr(net, name, value)
    return net


@dataclasses.dataclass
class Cache:
    total: object = None
    gain: float = 1.0


def fills(self, x, state):
    state.copy_(state + x)
    return {"y": state * 2}


def fills_and_returns(self, x, state):
    return {"y": state.add_(x) * 2, "total": state}


def rebinds(self, x, state):
    state["total"] = state["total"] + x
    return {"y": state["total"] * 2}


def appends(self, x, state):
    state.append(x * 2)
    return {"y": sum(state) * 2}


def counts(self, x, state):
    state.gain += 1
    return {"y": x * state.gain}


def updates_and_returns(self, x, state):
    state.total = x + 1 if state.total is None else state.total + x
    return {"y": state.total * 2, "state": state}


def looping(new_state):
    def run(engine, sample):
        state = new_state()
        return {"y": np.stack([engine(x=sample["x"], state=state)["y"] for _ in range(3)])}

    return run


WRITERS = [(fills, X.copy), (rebinds, lambda: {"total": X.copy()}), (appends, list), (counts, Cache)]


@pytest.mark.parametrize(("forward", "state"), WRITERS)
def test_a_write_that_is_not_returned_is_refused(forward, state):
    with pytest.raises(ValueError, match=r'its (input|argument) "state"'):
        tune(**COMMON, model=module(forward), data={"x": X, "state": state()})


@pytest.mark.parametrize(("forward", "state"), [*WRITERS, (fills_and_returns, X.copy), (updates_and_returns, Cache)])
def test_a_loop_that_relies_on_a_write_is_refused(forward, state):
    with pytest.raises(ValueError, match=r'its (input|argument) "state"'):
        tune(**COMMON, model=module(forward), run=looping(state), data=DATA)


@pytest.mark.parametrize("copied", [True, False])
def test_a_cache_that_is_updated_and_returned_is_handed_on_once(tmp_path, copied):
    def run(engine, sample):
        state = engine(x=sample["x"], state=Cache(X * 0))["state"]
        engine(x=sample["x"], state=copy.deepcopy(state) if copied else state)
        return {"y": engine(x=sample["x"], state=state)["y"]}

    keywords = {**COMMON, "model": module(updates_and_returns), "run": run, "data": DATA}
    if copied:
        with load(tune(**keywords).export(tmp_path / "out")) as engine:
            np.testing.assert_allclose(run(engine, {"x": X})["y"], 4 * X, atol=1e-5)
    else:
        with pytest.raises(ValueError, match='"state", and the loop passes the same one again'):
            tune(**keywords)


def test_an_activation_in_place_works_unless_the_loop_looks_at_it():
    net = torch.nn.Sequential(torch.nn.LeakyReLU(inplace=True), torch.nn.Linear(4, 4))

    def unseen(engine, sample):
        return engine(x=sample["x"] * 2)

    def seen(engine, sample):
        x = sample["x"] * 2
        return {"y": engine(x=x)["output"] + x}

    assert tune(**COMMON, model=net, data=DATA).loss < 1e-5
    assert tune(**COMMON, model=net, data=DATA, run=unseen).loss < 1e-5
    with pytest.raises(GuardFailed, match="inaccurate"):
        tune(**COMMON, model=net, data=DATA, run=seen)


def drifts(self, x):
    self.level.data += 1e-3
    return x + self.level


def remembers(self, x):
    before, self.last = self.last, x
    return x if before is None else x + 1e-3 * before


def collects(self, x):
    self.log["seen"].append(x)
    return x * len(self.log["seen"])


@pytest.mark.parametrize("run", [None, lambda engine, sample: engine(sample)], ids=["a call", "a loop"])
@pytest.mark.parametrize(
    ("forward", "attributes", "name"),
    [
        (drifts, lambda: {"level": torch.nn.Buffer(torch.zeros(1))}, "the buffer level"),
        (drifts, lambda: {"level": torch.nn.Parameter(torch.zeros(1))}, "the parameter level"),
        (remembers, lambda: {"last": None}, "the attribute last"),
        (collects, lambda: {"log": {"seen": []}}, "the attribute log"),
    ],
)
def test_a_memory_is_named_even_within_the_tolerance(forward, attributes, name, run):
    keywords = COMMON | {"tolerance": Tolerance("lInf", 0.5)}
    with pytest.raises(GuardFailed, match=f"writes to {name},"):
        tune(**keywords, model=module(forward, **attributes()), data=DATA, run=run)


def test_what_a_module_keeps_and_does_not_read_is_no_memory():
    def forward(self, x):
        self.calls += 1
        self.latest = x * self.weight
        return self.latest

    net = module(forward, calls=0, weight=torch.nn.Parameter(torch.arange(4.0)), lock=threading.Lock())
    assert tune(**COMMON, model=net, data=DATA).loss < 1e-5


def test_an_objects_plain_attribute_is_the_same_in_every_sample():
    data = [{"state": Cache(X, gain)} for gain in (1.0, 2.0)]
    with pytest.raises(ValueError, match=r'"state_gain" is 2\.0, and the model is exported with 1\.0'):
        tune(**COMMON, model=module(lambda self, state: state.total * state.gain), data=data)


def test_a_dropout_that_the_user_switched_back_on_stays_on():
    net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout()).eval()
    net[1].train()
    with pytest.raises(GuardFailed, match="draws random numbers"):
        tune(**COMMON, model=net, data=DATA)


def test_a_wide_float_whose_digits_matter_is_not_rounded(tmp_path):
    times = 1e9 + X.astype(float)
    result = tune(**COMMON, model=module(lambda self, x: (x - 1e9).float()), data=times)
    with load(result.export(tmp_path / "out")) as engine:
        np.testing.assert_allclose(engine(x=times)["output"], X, atol=1e-5)
