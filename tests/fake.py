"""A backend whose times, losses and faults follow a script, and guards that run on it in this process."""

import collections
import dataclasses
import json
import math
import os
from contextlib import ExitStack, nullcontext
from types import SimpleNamespace

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from pytest_gpt import Latency, Tolerance
from pytest_gpt.backends.protocol import Device, GraphBackend
from pytest_gpt.backends.runner import Runner
from pytest_gpt.core.platform import Platform
from pytest_gpt.core.routes import Knob
from pytest_gpt.core.timing import Call
from pytest_gpt.core.verdicts import KEYWORDS
from pytest_gpt.guard import modes
from pytest_gpt.guard.guard import Guard
from pytest_gpt.guard.runtimes import Runtimes
from pytest_gpt.guard.settings import Settings
from pytest_gpt.models.onnx.precision import knobs as precision
from pytest_gpt.report import terminal
from pytest_gpt.report.run import full_message
from pytest_gpt.report.spelling import UPKEEP
from pytest_gpt.store.pins import PinStore
from pytest_gpt.worker.server import Server

from support import model_of


class Script:
    """A test replaces any of these. An engine keeps the time and the loss that it was built with."""

    def __init__(self):
        self.knobs = {"-fuse": Knob("on", ("on", "off")), "-tile": Knob("1", ("0", "1", "2"))}
        self.recipes = []
        self.formats = ("onnx",)
        self.version, self.device, self.driver = "1.0", "A", ""
        self.label = lambda route: route["-fuse"] + route["-tile"]
        self.ms = lambda route: 10
        self.loss = lambda route: 0
        self.holdout_loss = lambda route: self.loss(route)
        self.timed_ms = lambda label, ms: ms
        """One call's time today, given the time at the build."""
        self.extra_loss = lambda label, inputs: 0
        """Called for each untimed call."""
        self.sample_ms = lambda inputs: 0
        """What a sample adds to a call's time."""
        self.own_clock = False
        self.served_ms = lambda label, is_new_shape: 0
        """What a caller waits beyond the engine's own time."""
        self.source_ms = None
        """A function that gives the source model's time for a sample. Without one, it is not raced."""
        self.on_load = lambda label: None
        self.needs_vnni = lambda label: False
        self.building = None
        """The model's file name without its suffix, during a build."""
        self.built = []
        self.timed = collections.Counter()

    def by_label(self, ms=(), loss=()):
        """Engines are labelled by their values, as in `on1`. Unlisted ones take 10 ms and lose nothing."""
        self.ms = lambda route: dict(ms).get(self.label(route), 10)
        self.loss = lambda route: dict(loss).get(self.label(route), 0)


class FakeBackend(GraphBackend):
    script = None
    suffixes = (".fake",)
    formats = property(lambda self: self.script.formats)

    def version(self):
        return self.script.version

    def knobs(self):
        return {**precision.PRECISION, **self.script.knobs}

    def recipes(self):
        return self.script.recipes

    def build(self, job):
        script, route = self.script, job.route
        script.building = job.model.stem
        script.built.append(script.label(route))
        scale = math.prod(numpy_helper.to_array(weight).item() for weight in onnx.load(job.model).graph.initializer)
        facts = script.label(route), script.ms(route), script.loss(route), script.holdout_loss(route), scale
        return [engine_file(job.folder / "engine.fake", *facts)]

    def load(self, files):
        runner = FakeRunner(self.script, **json.loads(files[0].read_text()))
        runner.seen = vars(self).setdefault("seen", set())  # As a runtime's kernels, these last as long as its process.
        return runner

    def _needs_vnni(self, files):
        return self.script.needs_vnni(json.loads(files[0].read_text())["label"])

    def _device(self):
        platform = Platform("fake", "fake-box", f"fake {self.version()}", self.script.device, self.script.driver)
        return Device(platform, lock=f"fake {os.getpid()}", parallel_builds=False, has_own_clock=self.script.own_clock)


def engine_file(path, label="own", ms=10, loss=0, holdout_loss=None, scale=1.0):
    facts = {"label": label, "ms": ms, "losses": [loss, loss if holdout_loss is None else holdout_loss], "scale": scale}
    path.write_text(json.dumps(facts))
    return path


class FakeRunner(Runner):
    def __init__(self, script, label, ms, losses, scale):
        script.on_load(label)
        self.seen = set()
        self.script, self.label, self.ms, self.losses, self.scale = script, label, ms, losses, scale

    def __call__(self, inputs):
        self.seen.add(inputs["x"].shape)
        loss = self.losses[bool(inputs["x"].min() < 0)] + self.script.extra_loss(self.label, inputs)
        return {"y": inputs["x"] * self.scale + loss}

    def timer(self, inputs):
        def call():
            self.script.timed[self.label] += 1
            return Call(self.script.timed_ms(self.label, self.ms) + self.script.sample_ms(inputs))

        return call

    def served_timer(self, inputs, call):
        timer = self.timer(inputs)

        def served():
            is_new_shape = inputs["x"].shape not in self.seen
            self.seen.add(inputs["x"].shape)
            return Call(timer().ms + self.script.served_ms(self.label, is_new_shape))

        return served

    def close(self):
        pass


class ScriptedSource:
    """Stands in for the source models in the default race of `versus=`."""

    is_the_engine = False

    @classmethod
    def of(cls, workload, worker, candidate):
        return cls() if FakeBackend.script.source_ms else None

    def timers(self, samples):
        return nullcontext(("the source model", [lambda: Call(FakeBackend.script.source_ms()) for _ in samples]))


class InProcess:
    """Stands in for a worker's process."""

    def __init__(self, python, variables):
        self._server, self._reply = Server(), None

    def send(self, request):
        self._reply = self._server.answer(*request)

    def receive(self, seconds):
        return self._reply

    def ended(self):
        return False

    def new_output(self):
        return ""

    kill = new_output


def sample(number):
    """The negative ones are for a holdout."""
    return {"x": (np.arange(16.0).reshape(16, 1) + 16 * abs(number)) * np.sign(number)}


class Ran:
    def __init__(self, result, pinned):
        self.result, self.pinned = result, pinned
        self.record = UPKEEP.record(result.record, result.problem)
        lines = [line for line, _ in terminal.summary([self.record], verbosity=1)]
        self.text = "\n".join([full_message(self.record), *lines])

    def ends(self, outcome, verdict, *phrases):
        assert (self.record.outcome, self.record.verdict) == (outcome, verdict), self.text
        for phrase in phrases:
            assert phrase in self.text
        assert "⟨" not in self.text
        return self.record

    def passes(self, *phrases):
        return self.ends("passed", "ok", *phrases)

    def fails(self, verdict, *phrases):
        assert not self.pinned
        return self.ends("failed", verdict, *phrases)


class Lab:
    """One guard on the fake backend. The model multiplies by a number, and the loss is the mean error."""

    def __init__(self, path):
        self.path = path
        self.script = FakeBackend.script = Script()
        self.settings = Settings(modes.CHECK, path, path / "trt_pins", journals=path / "journals")
        self.settings = dataclasses.replace(self.settings, stale_on=(*KEYWORDS, "runtime"))
        self.store = PinStore(self.settings.pins, path)
        self.test = "test.py::test"
        self.said = []
        self.keywords = {
            "model": "model.onnx",
            "data": [sample(1), sample(2)],
            "tolerance": Tolerance("l1", 1),
            "latency": Latency(0.05),
            "backend": "fake",
        }
        self.model()

    def model(self, scale=1.0, layers=("only",), name="model"):
        values = ["x", *(f"after {layer}" for layer in layers[:-1]), "y"]
        nodes = [helper.make_node("MatMul", [values[i], f"w{i}"], [values[i + 1]], n) for i, n in enumerate(layers)]
        weights = {f"w{index}": np.full((1, 1), 1.0 if index else float(scale)) for index in range(len(layers))}
        kind = (TensorProto.DOUBLE, ["rows", 1])
        onnx.save(model_of(nodes, {"x": kind}, {"y": kind}, weights), self.path / f"{name}.onnx")

    def declare(self, **keywords):
        self.keywords |= keywords

    def run(self, mode=modes.CHECK, **settings):
        settings = dataclasses.replace(self.settings, mode=mode, **settings)
        progress = SimpleNamespace(show=lambda position: None, say=self.said.append, end=lambda: None)
        before = self.stored()
        with ExitStack() as stack:
            result = Guard(self.test, settings, Runtimes(settings), progress, stack).run(self.keywords, self.path)
            result = result if result.problem else result.committed()
        return Ran(result, self.stored() != before)

    def pinned(self, **keywords):
        self.declare(**keywords)
        return self.run(modes.UPDATE).passes("1 pin written")

    @property
    def pin(self):
        return self.store.read("test.py::test", "fake-box")

    def stored(self):
        return {path: path.read_bytes() for path in self.path.glob("trt_pins/**/*") if path.is_file()}
