"""Models of several classes write PyTorch's tokens through `engine.model`."""

import pytest

from pytest_gpt import load, tune

import tiny


@pytest.mark.parametrize("name", tiny.NAMES)
def test_an_export_writes_the_tokens_of_its_source(name, tmp_path):
    source = tiny.model(name)
    result = tune(**tiny.guard(source))
    with load(result.export(tmp_path / "deploy")) as engine:
        assert tiny.differing_ways(source, engine.model) == []
        assert tiny.differing_ways(tiny.model(name, seed=1), engine.model) != []
        assert all(weight.is_meta for weight in engine.model.parameters())
        assert engine.processor is None
