"""Runs a story on the scripted backend, and writes down all that a user would see of it.

Each step is a flat mapping of facts. To stay short, a step lists only the facts in which it differs from an earlier
one, which its heading names. Time, memory and chance are scripted, so the figures are the same on every machine.
"""

import contextlib
import io
import json
import random
import re
import threading
import time
from xml.etree import ElementTree

# All the private names that the stories need. When a module moves, only these lines change.
from pytest_gpt import GuardFailed, __version__, tune
from pytest_gpt.backends import cpu
from pytest_gpt.backends.protocol import Unavailable
from pytest_gpt.cli import main
from pytest_gpt.core.routes import Route
from pytest_gpt.core.verdicts import Verdict
from pytest_gpt.guard import modes
from pytest_gpt.models.onnx.precision.knobs import INT8 as INT8_KNOBS
from pytest_gpt.report import json_file, junit, markdown, terminal
from pytest_gpt.report.html import page
from pytest_gpt.report.run import Run, full_message

__all__ = ["INT8_KNOBS", "Story", "Unavailable", "route_text"]


def route_text(knobs):
    return str(Route(knobs))


MODES = {
    "check": modes.CHECK,
    "replay": modes.REPLAY,
    "tune": modes.TUNE,
    "update": modes.UPDATE,
    "update by replay": modes.UPDATE_BY_REPLAY,
    "update by search": modes.UPDATE_BY_SEARCH,
    "dry run": modes.DRY_RUN,
}
DIGEST = re.compile(r"\b(?=\d*[a-f])[0-9a-f]{12,64}\b")
PLACE_IN_A_STORY = re.compile(r"\S*test_frozen\.py:\d+")
LONG_FLOAT = re.compile(r"\d+\.\d{7,}(e-?\d+)?")


class Machine:
    """Stands in for the clock, the memory and the scheduler. Time passes only when a story spends it."""

    def __init__(self, monkeypatch):
        self.memory_bytes = 0
        self._microseconds = 0
        self._lock = threading.Lock()
        for clock in ("monotonic", "perf_counter", "process_time"):
            monkeypatch.setattr(time, clock, lambda: self._microseconds / 1e6)
        monkeypatch.setattr(cpu, "peak_memory", lambda: self.memory_bytes)
        monkeypatch.setattr(cpu, "queue_wait_ms", lambda: 0.0)
        monkeypatch.setattr(cpu, "usable_cores", lambda: 2)
        monkeypatch.setattr(random, "Random", SeededRandom)

    def spend(self, ms):
        with self._lock:
            self._microseconds += round(ms * 1000)


class SeededRandom(random.Random):
    """A race draws the order of its calls."""

    def __init__(self, seed=0):
        super().__init__(seed)


class Story:
    def __init__(self, lab, monkeypatch):
        self.lab, self.script = lab, lab.script
        self.machine = Machine(monkeypatch)
        self._lines = []
        self._steps = []
        self._pin_texts = []
        self._pin_facts = {}
        self._digests = {}
        self._record = None
        monkeypatch.chdir(lab.path)
        monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(lab.path.parent))

    @property
    def text(self):
        return "\n".join(self._lines).lstrip() + "\n"

    @property
    def pin_file(self):
        (path,) = self.lab.path.glob("trt_pins/*.json")
        return path

    def step(self, title, mode="check", accept="", settings=(), **keywords):
        """Run the guard. The keywords hold for this step alone, unless it writes a pin."""
        declared = self.lab.keywords
        self.lab.keywords = declared | keywords
        self.script.built.clear()
        ran = self.lab.run(MODES[mode], accept=tuple(map(Verdict, accept.split())), **dict(settings))
        if not ran.record.pin_written:
            self.lab.keywords = declared
        self._record = ran.record
        facts = facts_of(ran.record)
        facts["builds"] = str(len(self.script.built))
        self._write_step(f"{title} [{mode}] -> {ran.record.verdict}", ran.record.verdict, facts)
        if ran.pinned:
            self._write_pin()

    def reports(self):
        """The last step's Markdown summary, and the text of its page."""
        run = Run([self._record])
        self.write("markdown", markdown.summary(run))
        html = re.sub(r"<(style|script).*?</\1>", "", page.document(run), flags=re.DOTALL)
        self.write("html", " ".join(re.sub(r"<[^>]*>", " ", html).split()))

    def show(self):
        self.command("show", str(self.pin_file))

    def diff(self):
        """Compare the last two pins."""
        for name, text in zip(("old.json", "new.json"), self._pin_texts[-2:], strict=True):
            (self.lab.path / name).write_text(text)
        self.command("diff", "old.json", "new.json")

    def command(self, *words):
        printed = io.StringIO()
        with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
            status = main(words)
        self.write(f"pytest-gpt {' '.join(words)} -> {status}", printed.getvalue())

    def tune(self, title, **keywords):
        try:
            said = str(tune(**(self.lab.keywords | keywords)))
        except (GuardFailed, ValueError) as error:
            said = f"{type(error).__name__}: {error}"
        self.write(f"tune(): {title}", said)

    def write(self, label, text):
        lines = self._portable(text).strip("\n").splitlines()
        label = self._portable(label)
        if len(lines) == 1:
            self._lines.append(f"{label}: {lines[0]}".rstrip())
        else:
            self._lines += [f"{label}:", *(f"  | {line}".rstrip() for line in lines)]

    def _write_step(self, title, verdict, facts):
        """It is written as a change to the latest step with its verdict, or else to the one before it."""
        heading, earlier = f"## {len(self._steps) + 1}. {title}", {}
        if self._steps:
            alike = [number for number, step in enumerate(self._steps) if step[0] == verdict]
            number = max(alike, default=len(self._steps) - 1)
            heading, earlier = f"{heading}; as {number + 1}, but", self._steps[number][1]
        self._steps.append((verdict, facts))
        self._lines += ["", heading]
        self._write_changes(earlier, facts)

    def _write_pin(self):
        self._pin_texts.append(self.pin_file.read_text())
        pin = json.loads(self._pin_texts[-1])
        pin["references"]["bytes"] = "(NumPy's)"
        pin["trials"] = as_table(pin["trials"])
        facts = flat("pin", pin, depth=2)
        self._write_changes(self._pin_facts, facts)
        self._pin_facts = facts

    def _write_changes(self, old, new):
        for key, text in new.items():
            if old.get(key) != text:
                self.write(key, text)
        gone = [key for key in old if key not in new]
        if gone:
            self.write("without", ", ".join(gone))

    def _portable(self, text):
        """Digests are numbered as they appear, which keeps which are equal and drops what a library's bytes decide."""

        def numbered(found):
            return f"#{self._digests.setdefault(found[0][:12], len(self._digests) + 1)}"

        text = text.replace(str(self.lab.path), "TMP").replace(__version__, "VERSION")
        text = PLACE_IN_A_STORY.sub("test_frozen.py:LINE", text)
        return DIGEST.sub(numbered, text.replace("\\\\", "/"))


def facts_of(record):
    """The record as --trt-json writes it, the message, the terminal's summary and JUnit."""
    run = Run([record])
    (entry,) = json.loads(json_file.document(run))["guards"]
    message = full_message(record)
    facts = {}
    if message:
        facts["message"] = message

    # A text that is written in full elsewhere is only named.
    names = {message: "MESSAGE", message.partition("\n")[0].removeprefix(f"{record.verdict}: "): "WHY"}
    for kind in ("next_steps", "warnings", "notes", "accepted"):
        names |= {text: f"{kind.upper()}[{index}]" for index, text in enumerate(entry[kind])}
    facts["terminal"] = named("\n".join(line for line, _ in terminal.summary([record], verbosity=1)), names)
    if "\n".join([entry["message"], "", *entry["next_steps"]]).strip() == message:
        del entry["message"], entry["next_steps"]
    gates = entry.pop("gates")
    facts["gates"] = " ".join(gate["name"] for gate in gates)
    for gate in gates:
        facts[f"gate {gate['name']}"] = named(f"{gate['status']}: {gate['message']}", names)
    entry["times_ms"] = {shape: [len(ms), min(ms), max(ms)] for shape, ms in entry["times_ms"].items() if ms}
    for key in ("worst_samples", "trials"):
        entry[key] = as_table(entry[key])
    facts |= flat("", without_defaults(entry), depth=1)

    suite = ElementTree.fromstring(junit.document(run)).find("testsuite")
    for name, value in sorted((one.get("name"), one.get("value")) for one in suite.iter("property")):
        facts[name] = short_floats(value)
    for case in suite.iter("testcase"):
        name = case.get("name")
        said = " ".join(f"<{child.tag}> {child.get('message', '')} {child.text or ''}".strip() for child in case)
        own = {gate["message"]: "GATE" for gate in gates if name == f"gate {gate['name']}"}
        facts[f"case {name}"] = named(said, own or names)
    return facts


def named(text, names):
    for long, name in names.items():
        if long:
            text = text.replace(long, name)
    return text


def as_table(rows):
    """The keys once, and then the values of each row."""
    if not rows:
        return []
    return [" ".join(rows[0]), *(list(row.values()) for row in rows)]


def without_defaults(value):
    if isinstance(value, list):
        return [without_defaults(item) for item in value]
    if isinstance(value, dict):
        return {key: without_defaults(item) for key, item in value.items() if item not in (None, [], {})}
    return value


def flat(name, value, depth):
    """A line of JSON for each key, down to this depth."""
    if depth == 0 or not isinstance(value, dict) or not value:
        return {name: json.dumps(rounded(value), ensure_ascii=False, separators=(",", ":"))}
    facts = {}
    for key, item in value.items():
        facts |= flat(f"{name}.{key}", item, depth - 1)
    return facts


def rounded(value):
    """A function is known by its probes, so those keep every digit."""
    if isinstance(value, float):
        return float(f"{value:.5g}")
    if isinstance(value, list):
        return [rounded(item) for item in value]
    if isinstance(value, dict):
        return {key: item if "probe" in key else rounded(item) for key, item in value.items()}
    return value


def short_floats(text):
    return LONG_FLOAT.sub(lambda found: f"{float(found[0]):.5g}", text)
