import numpy as np
import pytest
from onnx import numpy_helper

from support import ONE_THREAD, mlp

# Colour codes, NUL, and what XML, HTML, Markdown and workflow commands each act on.
HOSTILE = "\x1b[31mred\x1b[0m \x00 <b>bold</b> ]]> & ``` | 100%0A,x:y é"
READABLE = "red   <b>bold</b> ]]> & ``` | 100%0A,x:y é"

UNDECIDED = """
@pytest.fixture(autouse=True)
def undecided(request, monkeypatch):
    '''A real race, whose verdict is withheld: no pair of engines is sure to be too close to call.'''
    import dataclasses
    from pytest_gpt.core.race import PairedTimer
    from pytest_gpt.core.verdicts import Timing
    real = PairedTimer.gate
    if request.node.name == "test_undecided":
        monkeypatch.setattr(PairedTimer, "gate", lambda *a: dataclasses.replace(real(*a), verdict=Timing.INCONCLUSIVE))
"""


class Story:
    """A project with a guard for each way to end, tuned once, with every report switched on."""

    readable = READABLE

    def __init__(self, project):
        self.path = project.path
        broken, wrong = mlp(), mlp(seed=1)
        broken.graph.node[1].op_type, broken.graph.node[1].name = "Reshape", HOSTILE.replace("\x00", " ")
        broken.graph.node[1].input.append("odd")
        broken.graph.initializer.append(numpy_helper.from_array(np.array([7, -1]), "odd"))
        project.model(broken, "broken.onnx")
        project.model(wrong, "wrong.onnx")
        project.model(mlp(delay=4), "slow.onnx")
        project.model(mlp(), "changing.onnx")
        routes = {
            "model": '{name: name + ".onnx" for name in ("slow", "model", "wrong", "broken")}',
            "routes": repr(f"{ONE_THREAD} -model=[slow|model|wrong|broken]"),
            "search": '"fast"',
            "latency": "Latency(1.0, budget_ms=5000)",
            "max_engine_mb": "50",
        }
        changing = project.marker(model='"changing.onnx"')
        project.source(
            f"""{UNDECIDED}
@{project.marker(**routes)}
def test_routes(): pass

@{changing}
def test_slower(): pass

@{changing}
def test_undecided(): pass

@pytest.mark.skip(reason={HOSTILE!r})
@pytest.mark.parametrize("text", ["<i>|`a`,50%"])
@{project.marker()}
def test_skipped(text): pass
"""
        )
        project.run("--trt-update", "-k", "slower or undecided").passes(count=2)
        project.model(mlp(delay=16), "changing.onnx")
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("GITHUB_ACTIONS", "true")
            patch.setenv("GITHUB_WORKSPACE", str(project.path.parent))
            patch.setenv("GITHUB_STEP_SUMMARY", str(project.path / "summary.md"))
            (project.path / "summary.md").write_text("An earlier step.")
            reports = "--trt-junit=gates.xml", "--junitxml=own.xml", "--trt-html=page.html"
            self.run = project.run("--trt-tune", "--trt-explain-failures", "-o", "trt_undecided=skip", *reports)
        self.run.result.assert_outcomes(passed=1, failed=1, skipped=2)
        self.guards = {guard["test"].split("::")[1].split("[")[0]: guard for guard in self.run.guards}


@pytest.fixture(scope="session")
def stories():
    return []


@pytest.fixture
def story(request, stories):
    """pytester serves one test at a time, so the first to ask makes the story for all."""
    if not stories:
        stories.append(Story(request.getfixturevalue("project")))
    return stories[0]
