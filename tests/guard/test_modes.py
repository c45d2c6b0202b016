import shutil

import numpy as np
import pytest

from support import ONE_THREAD, batch, mlp


def test_from_no_pin_through_all_four_modes(project):
    project.declare(
        """
        assert trt_engine(x=support.batch(9))["y"].shape == (8, 32)
        assert trt_engine({"x": support.batch(9, 3)})["y"].shape == (3, 32)
        assert (trt_result.route, trt_result.backend) == (support.ONE_THREAD, "onnxruntime")
        assert (trt_result.speedup, trt_result.ratio) == (1, None)
        assert trt_result.loss < 1e-6 < trt_result.latency_ms
        assert [trial.status for trial in trt_result.trials] == ["ok"]
        """
    )
    project.run().fails("no-pin", "pytest test_guard.py::test_model --trt-update")
    project.run("--trt-replay").fails("no-pin")
    project.run("--trt-tune").passes("No pin was written")
    assert project.stored() == {}
    project.run("--trt-update").passes("1 pin written")
    before = project.stored()
    assert project.run().passes().guard["race"] is None
    project.run("--trt-replay", "-v").passes("byte for byte the pinned one")
    project.run("--trt-tune").passes("byte for byte the pinned one")
    project.run("--trt-update").passes("No pin was written")
    assert project.stored() == before


def test_a_pin_holds_no_path_and_works_in_a_moved_checkout_from_another_folder(project, tmp_path, monkeypatch):
    project.pinned(model=repr(str(project.path / "model.onnx")))
    assert not any(str(project.path).encode() in content for content in project.stored().values())
    project.declare()
    moved = shutil.copytree(project.path, tmp_path / "a new pläce")
    monkeypatch.chdir(moved / "data")
    project.run("..").passes()


@pytest.mark.parametrize("external", [False, True])
def test_changed_weights(project, external):
    def save(model):
        (project.path / "weights.bin").unlink(missing_ok=True)
        project.model(model, save_as_external_data=external, location="weights.bin")
        return (project.path / "model.onnx").read_bytes()

    graph = save(mlp())
    project.pinned()
    before = project.stored()
    assert (save(mlp(seed=1)) == graph) == external
    project.run().fails("stale", "model (model.onnx) changed", "moved: the model moved, not the route")
    for flag in ("--trt-replay", "--trt-tune", "--trt-update"):
        run = project.run(flag).fails("moved", 'output "y" has cos loss', "4 of 4 samples", "element", "--trt-accept")
        assert [sample["loss"] > 0.01 for sample in run.guard["worst_samples"]] == [True] * 4
    assert project.stored() == before
    project.run("--trt-update", "--trt-accept").passes("accepted")
    assert project.pin["accepted"][0].startswith("moved: ")
    project.run().passes()


def test_saving_the_samples_another_way_changes_nothing(project):
    project.pinned()
    project.declare(data="[np.asfortranarray(support.batch(n), float) for n in range(4)]")
    project.run().passes()


def test_renamed_outputs(project):
    project.pinned()
    model = mlp()
    model.graph.output[0].name = model.graph.node[-1].output[0] = "z"
    project.model(model)
    project.run().fails("weaker", "its outputs were y, and are now z")
    project.run("--trt-update", "--trt-accept").passes()


def test_supplied_references_that_move(project):
    project.model(mlp(scale=0.5))
    project.declare("np.savez('data/0.npz', x=support.batch(0), **trt_engine(x=support.batch(0)))")
    project.run("--trt-tune").passes()
    project.pinned(data='"data/0.npz"', tolerance='Tolerance("l1", 0.01)')
    project.sample(0, x=batch(0), y=np.load(project.path / "data/0.npz")["y"] * 2)
    project.run("--trt-replay").fails("moved", "the references that come with the samples moved")


def test_a_replay_whose_group_is_gone_says_so(project):
    project.pinned(groups='{"g": "/first/*"}', routes=repr(f"{ONE_THREAD} -precision:g=int8"))
    project.declare()
    project.run("--trt-replay").fails("stale", "can no longer be built", "-precision:g", "--trt-tune")
    project.run().fails("stale", "Search again and pin the winner:  pytest test_guard.py::test_model --trt-update")


def test_an_update_is_refused_under_ci(project, monkeypatch):
    monkeypatch.setenv("CI", "true")
    run = project.run("--trt-update").says("variable CI is set", "--trt-update-in-ci")
    assert (run.result.ret, project.stored()) == (pytest.ExitCode.USAGE_ERROR, {})
    project.run("--trt-update", "--trt-update-in-ci").passes("1 pin written")
    project.declare(tolerance='Tolerance("cos", 0.02)')
    run = project.run("--trt-update", "--trt-update-in-ci", "-c", "tox.ini", "--rootdir=.")
    run.fails("weaker", "--trt-accept-only=weaker --trt-update-in-ci -c tox.ini --rootdir=.")


def test_references_that_cos_cannot_tell_apart_still_count_as_moved(project):
    project.pinned()
    project.model(mlp(scale=2))
    assert "did not move" not in project.run("--trt-update").passes("references moved within").text


def test_a_failed_teardown_shows_in_the_summary(project):
    project.declare(prelude="@pytest.fixture\ndef leaky():\n    yield\n    assert False", arguments="leaky")
    run = project.run("--trt-tune").says("teardown failed", "1 failed")
    assert run.guard["verdict"] == "error"


def test_the_budget(project):
    project.model(mlp(delay=2))
    project.declare(latency="Latency(budget_ms=0.001)")
    project.run("--trt-update", "--trt-accept").fails("over-budget", "p50 is", "limit 0.001 ms")
    assert project.stored() == {}
    project.pinned(latency="Latency(budget_ms=5000, percentile=95)")
    budget = project.run().passes().guard["budget"]
    assert (budget["verdict"], budget["calls"]) == ("pass", 90)
