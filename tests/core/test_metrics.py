import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_gpt import Latency, Tolerance
from pytest_gpt.core.problem import Problem
from pytest_gpt.limits.accuracy import judging, metrics, vacuity
from pytest_gpt.limits.accuracy.rules import rules_for
from pytest_gpt.limits.accuracy.summary import AccuracySummary
from pytest_gpt.limits.accuracy.tolerance import METRICS


def finding(tolerance, output, reference):
    (only,) = judging.judge(rules_for(tolerance, ["y"]), {"y": np.asarray(output)}, {"y": np.asarray(reference)}, {})
    return only


@pytest.mark.parametrize(("metric", "loss"), [("L0", 0.5), ("l1", 2), ("l2", 8), ("LINF", 4), ("Cos", 0.4)])
def test_the_tuners_example(metric, loss):
    assert finding(Tolerance(metric, 1), [3.0, 4.0], [3.0, 0.0]).loss == pytest.approx(loss)


@given(st.lists(st.tuples(st.integers(-999, 999), st.integers(-999, 999)), min_size=1, max_size=9))
def test_against_plain_python(pairs):
    a, r = ([pair[side] / 8 for pair in pairs] for side in (0, 1))
    gaps = [abs(x - y) for x, y in zip(a, r, strict=True)]
    norms = math.hypot(*a) * math.hypot(*r)
    expected = {
        "l0": sum(gap > 1 + 0.1 * abs(y) for gap, y in zip(gaps, r, strict=True)) / len(a),
        "l1": sum(gaps) / len(a),
        "l2": sum(gap * gap for gap in gaps) / len(a),
        "lInf": max(gaps),
        "cos": 0 if a == r else 1 - sum(x * y for x, y in zip(a, r, strict=True)) / norms if norms else 1,
    }
    for metric, loss in expected.items():
        assert metrics.loss(metric, np.float32(a), np.float32(r), 1, 0.1) == pytest.approx(loss, abs=1e-12)


@pytest.mark.parametrize("metric", [*METRICS, lambda output, reference: 0.0])
class TestEveryMetric:
    @pytest.mark.parametrize("same", [[], [0.0, 0.0], [-np.inf, 1.0], ["a"], [True], 3.0])
    def test_a_match_passes_a_threshold_of_zero(self, metric, same):
        assert finding(Tolerance(metric, 0), same, same).passed

    @pytest.mark.parametrize(
        ("output", "reference", "words"),
        [
            ([np.nan, 1], [1.0, 1], "has NaN"),
            ([np.inf, 1], [1.0, 1], "has an infinity"),
            ([1.0, 1], [np.inf, 1], "has a finite value"),
            ([-np.inf, 1], [np.inf, 1], "has an infinity"),
            ([[1.0, 1]], [1.0, 1], "has shape (1, 2)"),
            ([], [1.0], "has shape (0,)"),
            (["1"], [1.0], "the reference float64"),
        ],
    )
    def test_no_threshold_forgives(self, metric, output, reference, words):
        result = finding(Tolerance(metric, 1e300), output, reference)
        assert not result.passed
        assert words in str(result)


def test_a_loss_at_the_threshold_fails():
    assert not finding(Tolerance("lInf", 4), [4.0], [0.0]).passed
    assert finding(Tolerance("lInf", 4.001), [4.0], [0.0]).passed


@pytest.mark.parametrize(("output", "reference"), [(["a", "b"], ["a", "c"]), ([True, True], [True, False])])
def test_strings_and_booleans_must_match_exactly(output, reference):
    assert "must match exactly" in str(finding(Tolerance("l0", 0.9), output, reference))


def test_large_integers_and_floats_keep_their_differences():
    assert finding(Tolerance("lInf", 0), [2**60 + 1], [2**60]).loss == 1
    assert finding(Tolerance("lInf", 0), np.int8([127]), np.int8([-128])).loss == 255
    assert finding(Tolerance("cos", 1), [3e200, 4e200], [3e200, 0]).loss == pytest.approx(0.4)
    assert finding(Tolerance("lInf", 1), [1 + 2j], [1 + 0j]).loss == 2


def test_a_missing_output_fails():
    (result,) = judging.judge(rules_for(Tolerance("cos", 1), ["y"]), {}, {"y": np.ones(1)}, {})
    assert str(result) == 'output "y" is missing'


def test_a_function_that_returns_nan_fails_and_a_negative_loss_is_refused():
    assert not finding(Tolerance(lambda a, r: math.nan, 1), [1.0], [2.0]).passed
    with pytest.raises(Problem, match="returned -1"):
        finding(Tolerance(lambda a, r: (a - r).sum(), 1), [1.0], [2.0])


def test_the_worst_is_the_nearest_to_its_own_limit():
    rules = rules_for({"a": Tolerance("l1", 100), "b": Tolerance("l1", 0.1)}, ["a", "b"])
    tally = AccuracySummary()
    tally.add(
        "first",
        judging.judge(rules, {"a": np.ones(1) * 50, "b": np.ones(1) * 0.09}, dict.fromkeys("ab", np.zeros(1)), {}),
    )
    assert (tally.worst.subject, tally.passed) == ('output "b"', True)
    assert not AccuracySummary().passed


def test_zeros_that_pass_one_output_warn_and_zeros_that_pass_all_are_refused():
    samples = [({}, {"big": np.full(2, 9.0), "small": np.full(2, 0.01), "flag": np.zeros(2, bool)})]
    outputs = list(samples[0][1])
    (warning,) = vacuity.refuse_vacuous_tolerance(rules_for(Tolerance("lInf", 1), outputs), lambda: samples)
    assert "all zeros in small would pass" in warning
    with pytest.raises(Problem, match="guards nothing"):
        vacuity.refuse_vacuous_tolerance(
            rules_for([Tolerance("cos", 0.1), Tolerance("lInf", 10)], outputs), lambda: samples
        )
    with pytest.raises(Problem, match="every reference is all zeros"):
        vacuity.refuse_vacuous_tolerance(rules_for(Tolerance("cos", 0.1), ["y"]), lambda: [({}, {"y": np.zeros(2)})])


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Tolerance("cosine", 0.1), "Did you mean cos"),
        (lambda: Tolerance("cos", -1), "not negative"),
        (lambda: Tolerance("cos", math.nan), "finite"),
        (lambda: Tolerance("cos", "0.1"), "must be a number"),
        (lambda: Tolerance("cos", 0.1, atol=1), 'belong to the metric "l0"'),
        (lambda: Tolerance("l0", 0.1, rtol=-1), "not negative"),
        (lambda: Tolerance("cos", 0.1, on="logits"), "dict of tolerances"),
        (lambda: Tolerance(0.1, 0.1), "a name or a function"),
        (lambda: Latency(max_regression=-0.1), "not negative"),
        (lambda: Latency(budget_ms=0), "above 0"),
        (lambda: Latency(percentile=0.95), "from 1 to 99.9"),
    ],
)
def test_bad_limits(make, words):
    with pytest.raises((ValueError, TypeError), match=words):
        make()


def kl(output, reference):
    (finding,) = judging.judge(rules_for(Tolerance("KL", 1), ["y"]), {"y": output}, {"y": reference}, {})
    return finding.loss


def test_kl_runs_from_the_reference_to_the_output_and_is_a_mean_over_rows():
    reference, output = np.log([[0.5, 0.5], [0.2, 0.8]]), np.log([[0.9, 0.1], [0.2, 0.8]])
    assert kl(output, reference) == pytest.approx((0.5 * math.log(0.5 / 0.9) + 0.5 * math.log(0.5 / 0.1)) / 2)


@given(st.integers(0, 99), st.floats(-1e4, 1e4), st.sampled_from([-np.inf, -1e30]))
def test_kl_ignores_a_shift_and_masked_scores(seed, shift, mask):
    reference, output = np.random.default_rng(seed).normal(size=(2, 3, 5))
    masked = (np.pad(side, ((0, 0), (0, 2)), constant_values=mask) for side in (output + shift, reference))
    assert kl(*masked) == pytest.approx(kl(output, reference))


def test_only_an_output_behind_on_may_change_its_shape():
    best = Tolerance("lInf", 0.1, on=lambda outputs, _: outputs["boxes"].max())
    references = {"boxes": np.array([0.9, 0.2])}

    def passes(tolerance, boxes):
        findings = judging.judge(rules_for(tolerance, ["boxes"]), {"boxes": np.array(boxes)}, references, {})
        return all(finding.passed for finding in findings)

    assert passes(best, [0.9])
    assert not any([passes(best, [0.2]), passes(best, [0.9, 0.1, np.nan]), passes([best, Tolerance("l1", 9)], [0.9])])


def test_losses_are_named_by_their_output_or_function_whatever_that_is_called():
    def quoted(outputs, inputs):
        return outputs['output "y"']

    rules = rules_for([Tolerance("l1", 1), Tolerance("l1", 1, on=quoted)], ['output "y"'])
    summary = AccuracySummary()
    summary.add("one", judging.judge(rules, {'output "y"': np.ones(2)}, {'output "y"': np.zeros(2)}, {}))
    assert summary.losses == {'output "y"': 1, "quoted()": 1}
