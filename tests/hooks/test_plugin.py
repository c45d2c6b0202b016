import xml.etree.ElementTree as ET

import pytest

from support import mlp


def test_an_idle_plugin_imports_nothing_heavy_and_prints_nothing(project):
    project.pytester.makepyfile(
        test_guard="""
        import sys

        def test_idle():
            assert not {"numpy", "onnx", "onnxruntime", "torch", "tensorrt", "tensorrt_rtx"} & set(sys.modules)
            assert {name for name in sys.modules if "pytest_gpt." in name} == {
                "pytest_gpt.plugin", "pytest_gpt.core", "pytest_gpt.core.keywords"
            }
        """
    )
    result = project.pytester.runpytest_subprocess()
    result.assert_outcomes(passed=1)
    assert "pytest-gpt:" not in result.stdout.str()
    project.pytester.makepyfile(test_guard="import sys\ndef test_idle(): assert 'numpy' not in sys.modules")
    project.pytester.runpytest_subprocess("--trt-strict").assert_outcomes(passed=1)


def test_fixtures_stand_in_for_keywords_and_a_parametrised_one_multiplies_the_test(project):
    project.source("""
        @pytest.fixture(params=[0, 1])
        def trt_model(request): return support.mlp(seed=request.param)
        @pytest.fixture
        def trt_data(): return "data"
        @pytest.fixture
        def trt_tolerance(): return Tolerance("l1", 0.01)
        @pytest.fixture
        def trt_latency(): return Latency(0.25)

        @pytest.mark.trt_tune
        def test_bare(): pass

        def test_plain(): pass
    """)
    run = project.run("--trt-update", "--trt-backend=onnxruntime")
    run.result.assert_outcomes(passed=3)
    assert [guard["test"] for guard in run.guards] == ["test_guard.py::test_bare[0]", "test_guard.py::test_bare[1]"]
    assert len(list(project.path.glob("trt_pins/engines/*"))) == 2
    assert all('"max_regression": 0.25' in path.read_text() for path in project.path.glob("trt_pins/*.json"))


def test_the_nearest_marker_wins_keyword_by_keyword(project):
    project.source(f"""
        pytestmark = {project.marker()}
        def limit(value): return pytest.mark.trt_tune(tolerance=Tolerance("cos", value))

        def test_a(): pass

        @limit(0.02)
        class TestB:
            def test_b(self): pass

            @limit(0.03)
            @pytest.mark.parametrize("_", [0, pytest.param(1, marks=limit(0.04))])
            def test_c(self, _): pass
    """)
    assert [guard["threshold"] for guard in project.run("--trt-tune").passes(count=4).guards] == [
        0.02,
        0.03,
        0.04,
        0.01,
    ]


def test_misused_fixtures_get_a_clear_error(project):
    project.source(f"""
        @pytest.fixture
        def early(trt_result): return trt_result.loss

        @{project.marker()}
        def test_early(early): pass

        def test_unmarked(trt_engine): pass

        @{project.marker()}
        def test_wrong_input(trt_engine): trt_engine(z=support.batch(0))

        @pytest.mark.trt_tune("model.onnx")
        def test_positional(): pass
    """)
    run = project.run("--trt-update")
    run.result.assert_outcomes(errors=2, failed=2)
    run.says(
        "trt_result was used before the guard ran",
        "trt_engine needs a guard",
        'no input or output "z"',
        "keywords only",
    )
    assert project.stored() == {}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--trt-replay", "--trt-tune"], "cannot be combined"),
        (["--trt-update", "--trt-dry-run"], "cannot be combined"),
        (["--trt-accept"], "Add --trt-update"),
        (["--trt-timeout=0"], "not a number above 0"),
        (["--trt-pins=model.onnx"], "takes a folder"),
        (["--trt-pinned-python=nowhere/python"], "is not a program"),
        (["-o", "trt_stale_on=modell"], "'modell' is none of"),
        (["-o", "trt_timeout=soon"], "not a number above 0"),
    ],
)
def test_bad_flags_are_a_usage_error_before_any_test(project, flags, words):
    assert project.run(*flags).says(words).result.ret == pytest.ExitCode.USAGE_ERROR


def test_a_missing_backend_is_a_visible_skip_and_a_failure_when_required(project, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    project.declare("assert False", backend='"tensorrt"')
    project.run("--trt-update").skips("skipped", "tensorrt is not available", "nothing was checked", "1 not checked")
    project.run("--trt-require=tensorrt").fails("unavailable", "tensorrt is required")
    project.declare(backend=None)
    for has_gpu in (True, False):
        monkeypatch.setattr("pytest_gpt.guard.runtimes.has_gpu", lambda has_gpu=has_gpu: has_gpu)
        assert (
            "backend auto is onnxruntime" in project.run("--trt-tune").passes("tune on onnxruntime-").text
        ) == has_gpu
    project.run("--trt-tune", "--trt-require=tensorrt").fails("unavailable")
    project.run("--trt-tune", "--trt-backend=tensorrt").skips("skipped")
    assert project.stored() == {}


def test_a_mode_flag_with_no_guard_says_so(project):
    project.source("def test_plain(): pass")
    assert project.run("--trt-replay").says("no engine was checked").guards == []


def test_a_regression_is_a_failure_in_junit_with_hostile_text_kept_readable(project):
    project.declare(prelude="def data(): raise OSError('\\x1b[31mred\\x1b[0m \\0 < ]]> end')", data="data")
    project.run("--junitxml=junit.xml").fails("invalid")
    suite = ET.parse(project.path / "junit.xml").find("testsuite")
    assert (suite.get("failures"), suite.get("errors")) == ("1", "0")
    assert "red   < ]]> end" in suite.find("testcase/failure").text


def test_xdist_and_warnings_as_errors_change_no_verdict(project):
    project.ini("filterwarnings = error")
    project.model(mlp(), "other.onnx")
    project.source(f"""
        pytestmark = {project.marker(routes=repr("-precision=int8"))}
        def test_a(): pass
        @pytest.mark.trt_tune(model="other.onnx")
        def test_b(): pass
        @pytest.mark.skip(reason="not today")
        def test_c(): pass
    """)
    project.run("--trt-update", "-n", "2", subprocess=True).says("2 pins written", "not today; nothing was checked")
    project.model(mlp(seed=1), "other.onnx")
    for flags in ([], ["-n", "2"]):
        run = project.run("--trt-replay", *flags, subprocess=True).says("Guards: 1 failed, 1 passed, 1 not checked.")
        assert ([guard["verdict"] for guard in run.guards], run.result.ret) == (["ok", "moved", "skipped"], 1)
    project.source("def test_plain(): pass")
    project.run("-n", "2", subprocess=True).result.assert_outcomes(passed=1)


def test_tuning_needs_no_cache_and_no_capture(project):
    project.declare(routes='"-precision=[fp32|int8]"')
    project.run("--trt-update", "-p", "no:cacheprovider", "-s").passes("route 2 of 2")


def test_a_marker_works_with_no_flag_even_if_a_fixture_adds_it(project):
    project.source(f"""
        @pytest.fixture
        def late(request): request.applymarker({project.marker()})
        def test_late(late): pass
    """)
    result = project.pytester.runpytest()
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["no-pin *test_late*"])


@pytest.mark.skipif(pytest.version_tuple < (9, 2), reason="an earlier pytest gives a key one type")
@pytest.mark.parametrize("limit", ["2", '"2"'])
def test_numbers_in_pytests_own_toml_table(project, limit):
    (project.path / "tox.ini").unlink()
    (project.path / "pytest.toml").write_text(f"[pytest]\ntrt_timeout = 60.5\ntrt_max_routes = {limit}\n")
    project.declare(routes='"-precision=[fp32|int8] -int8:per_channel=[on|off]"', search='"full"')
    project.run("--trt-dry-run").fails("invalid", "limit of 2")


def test_the_benchmark_table_can_be_grouped_by_a_parameter_that_a_guard_lacks(project):
    project.run("--trt-tune", "--benchmark-group-by=func,param:size").passes("size=-")
