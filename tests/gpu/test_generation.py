"""`Generate` on a GPU."""

import pytest

pytest.importorskip("transformers")


@pytest.mark.parametrize(("name", "backend"), [("llama", "tensorrt"), ("t5", "tensorrt"), ("llama", "inductor-cuda")])
def test_an_engine_writes_the_tokens_of_its_source(project, name, backend):
    # TensorRT's fp32 is TF32, and this Llama's padded batch has a near tie. The guard holds such a batch to its KL.
    may_differ = ["a padded batch"] if (name, backend) == ("llama", "tensorrt") else []
    project.source(f"""
        import tiny

        SOURCE = tiny.model("{name}")

        @pytest.mark.trt_tune(**tiny.guard(SOURCE, backend="{backend}", routes=None, tolerance=Tolerance("kl", 1e-3)))
        def test_model(trt_engine):
            assert tiny.differing_ways(SOURCE, trt_engine.model) in ([], {may_differ})
    """)
    project.run("--trt-update", "-v", subprocess=True).passes("1 pin written")
