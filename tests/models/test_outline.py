"""A plain check takes the model's signature from the pin, and only while that is true of the file."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_gpt.data.signature import Signature, Tensor
from pytest_gpt.models import outline
from pytest_gpt.store.arrays import dtype_named

from support import mlp, parsed

TENSORS = st.builds(
    Tensor,
    st.sampled_from(["float32", "bfloat16", "int64", "bool", "object", "int4"]).map(dtype_named),
    st.none() | st.lists(st.none() | st.integers(1, 2**40), max_size=4).map(tuple),
)
SIDES = st.dictionaries(st.text(" []x,?*\né"), TENSORS, max_size=3)
NO_ONNX = 'import sys; assert "onnx" not in sys.modules'


@given(SIDES, SIDES)
def test_a_signature_comes_back_whole_and_in_order(tmp_path_factory, inputs, outputs):
    made, folder = outline.of("sha", Signature(inputs, outputs), []), tmp_path_factory.getbasetemp()
    found, _ = outline.recall(made, folder, lambda weights: "sha")
    assert (list(found.inputs.items()), list(found.outputs.items())) == (list(inputs.items()), list(outputs.items()))
    assert outline.recall(made, folder, lambda weights: "other") is None


def test_an_outline_never_leads_out_of_the_models_folder(tmp_path):
    (tmp_path / "models").mkdir()
    (tmp_path / "outside").touch()
    for name in ("../outside", str(tmp_path / "outside")):
        assert (
            outline.recall(outline.of("sha", Signature({}, {}), [name]), tmp_path / "models", lambda weights: "sha")
            is None
        )


def test_a_plain_check_does_not_import_onnx(project):
    project.model(mlp(), save_as_external_data=True, location="weights", size_threshold=0)
    project.pinned(groups='{"a": "/first/*"}')
    assert project.pin["outlines"]["default"]["inputs"] == ["float32[?,32] x"]
    source = project.path / "test_guard.py"
    source.write_text(source.read_text().replace(", support", "").replace("    pass", f"    {NO_ONNX}"))
    project.run(subprocess=True).passes()


@pytest.mark.parametrize("edit", [{"outputs": ["float32[?,32] a"]}, {"inputs": ["nonsense"]}])
def test_an_edited_outline_is_ignored(project, edit):
    project.model(parsed("g (float[n, 32] x) => (float[n, 32] a, float[n, 32] b) { a = Relu (x)  b = Tanh (x) }"))
    project.pinned(body='assert set(trt_engine(x=support.batch(0))) == {"a", "b"}')
    project.edit_pin(outlines={"default": {**project.pin["outlines"]["default"], **edit}})
    project.run().passes()


def test_a_group_that_matches_nothing_is_still_refused_at_once(project):
    project.pinned(groups='{"a": "/first/*"}')
    project.declare(groups='{"a": "/frist/*"}')
    assert project.run().says("/frist/*").guard["verdict"] not in ("ok", "stale")
