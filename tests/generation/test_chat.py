"""One tiny chat model: its guard, its export, and all that a service does with `engine.model`."""

import copy
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers as hf

from pytest_gpt import Generate, GuardFailed, Latency, Tolerance, cli, load, tune
from pytest_gpt.models.generation import front
from pytest_gpt.workloads.generation.inputs import prepared_processor

import tiny

PROMPTS = [{"prompt": "w5 w6 w7"}, {"prompt": ["w8", "w9 w10 w11"]}, {"prompt": [{"role": "user", "content": "w12"}]}]
RUN = Generate(tiny.tokenizer(), max_new_tokens=5)
SOURCE = tiny.model("llama")


def chat(**changes):
    return tiny.guard(SOURCE, **{"run": RUN, "data": PROMPTS, **changes})


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    latency = [Latency(budget_ms=9000, when="prefill"), Latency(budget_ms=900, when="decode")]
    return tune(**chat(latency=latency)).export(tmp_path_factory.mktemp("chat") / "deploy")


@pytest.fixture(scope="module")
def engine(export):
    with load(export) as loaded:
        yield loaded


def test_a_pipeline_and_a_streamer_take_the_model(engine):
    def answer(model):
        pipeline = hf.pipeline("text-generation", model=model, tokenizer=engine.processor)
        return pipeline(PROMPTS[2]["prompt"], max_new_tokens=6, do_sample=False)

    assert answer(engine.model) == answer(SOURCE)
    streamer = hf.TextIteratorStreamer(engine.processor, skip_prompt=True, skip_special_tokens=True)
    engine.model.generate(**engine.processor("w5 w6 w7", return_tensors="pt"), max_new_tokens=5, streamer=streamer)
    assert "".join(streamer) == RUN(engine, PROMPTS[0])["text"] != ""


@pytest.mark.parametrize(
    ("length", "keywords"), [(530, {}), (120, {"prompt_lookup_num_tokens": 3}), (3, {"cache_implementation": "static"})]
)
def test_a_prompt_in_chunks_and_other_caches_give_the_same_tokens(engine, length, keywords):
    inputs = {**tiny.tensors(SOURCE, 0, length=length), "min_new_tokens": 60, "max_new_tokens": 60, **keywords}
    assert torch.equal(engine.model.generate(**inputs), SOURCE.generate(**inputs))


def test_a_cache_stays_as_it_was_while_two_texts_go_on_from_it(engine):
    @torch.no_grad()
    def logits(model):
        (cache,) = [one for one in model(torch.tensor([[5, 6, 7]])).values() if isinstance(one, hf.Cache)]
        keyword = front.held_cache.keyword_of(model)
        caches = [copy.deepcopy(cache), cache]
        steps = [model(torch.tensor([[token]]), **{keyword: caches[token % 2]}).logits for token in range(8, 14)]
        return torch.cat(steps)

    torch.testing.assert_close(logits(engine.model), logits(SOURCE), atol=1e-4, rtol=0)


def test_two_calls_can_go_on_from_one_cache_in_its_buffers(engine):
    def step(before, token):
        caches = {name: before[f"output_{name}"] for name in empty}
        length = caches["cache_0_keys"].shape[2]
        ids = {"input_ids": np.array([[token]]), "position_ids": np.array([[length]]), "logits_at": np.array([0])}
        return engine(**ids, attention_mask=np.ones((1, length + 1), int), **caches)

    empty = {name: np.zeros((1, 2, 0, 16), "f") for name in ("cache_0_keys", "cache_0_values")}
    start = step({f"output_{name}": array for name, array in empty.items()}, 5)
    one, other = step(start, 6), step(start, 7)
    for before, tokens in ((one, [5, 6, 8]), (other, [5, 7, 8])):
        expected = SOURCE(torch.tensor([tokens])).logits[:, -1:].detach()
        np.testing.assert_allclose(step(before, 8)["logits"], expected, atol=1e-4)


def test_threads_generate_side_by_side(engine):
    def write(seed, model=engine.model):
        return model.generate(**tiny.tensors(SOURCE, seed), max_new_tokens=40).tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(write, range(8))) == [write(seed, SOURCE) for seed in range(8)]


@pytest.mark.parametrize(
    ("length", "keywords", "message"),
    [
        (601, {}, "601 tokens, and the engine takes 600"),
        (3, {"output_hidden_states": True, "return_dict_in_generate": True}, "does not take output_hidden_states"),
    ],
)
def test_the_model_refuses_what_its_engine_cannot_do(engine, length, keywords, message):
    with pytest.raises(ValueError, match=message):
        engine.model.generate(**tiny.tensors(SOURCE, 0, length=length), max_new_tokens=2, **keywords)


def test_an_export_names_what_its_model_needs(export):
    assert "transformers>=5.17" in (export / "requirements.txt").read_text().splitlines()


def test_check_holds_an_export_to_its_limits_on_logged_prompts(export, tmp_path, capsys):
    SOURCE.save_pretrained(tmp_path / "model")
    log = tmp_path / "log.jsonl"
    log.write_text("\n".join(map(json.dumps, PROMPTS)))
    assert cli.main(["check", str(export), f"--model={tmp_path / 'model'}", f"--data={log}"]) == 0
    printed = capsys.readouterr().out
    assert "is within its limits" in printed
    assert "prefill" in printed


def test_a_guard_is_pinned_checked_and_finds_other_weights(project, export):
    source = """import pytest, tiny
@pytest.mark.trt_tune(**tiny.guard(tiny.model("llama", seed={seed})))
def test_chat(trt_engine):
    assert tiny.differing_ways(tiny.model("llama", seed={seed}), trt_engine.model) == []
"""
    path = project.path / "test_guard.py"
    path.write_text(source.format(seed=0))
    project.run("--trt-update", "-v").passes("the export came from the cache", "100.0% of the likeliest tokens")
    assert "exporting" not in project.run("-v").passes().text
    path.write_text(source.format(seed=1))
    project.run().fails("stale", "model")


def test_an_explanation_names_the_layer_that_loses_most(export):
    with pytest.raises(GuardFailed) as failure:
        tune(**chat(routes="-precision:@/model/layers.0/mlp/up_proj/MatMul=int4"))
    assert "/model/layers.0/mlp/up_proj/MatMul" in str(failure.value.result.explain())


def test_a_checkpoint_in_bf16_is_judged_and_built_in_fp32(export):
    assert tune(**chat(model=copy.deepcopy(SOURCE).bfloat16())).loss < 1e-5


def test_auto_tries_blocks_and_pins_an_accurate_route(export):
    result = tune(**chat(routes="auto -ort:intra_op_num_threads=1", tolerance=Tolerance("kl", 0.05)))
    routes = " ".join(trial.route for trial in result.trials if trial.loss is not None)
    assert all(knob in routes for knob in ("-precision=block8", "-blocks:rounding=data", "-graph:cache_in_place=on"))
    assert result.loss < 0.05


@pytest.mark.parametrize(
    ("route", "backend", "limit"),
    [
        ("-graph:fused=off", "onnxruntime", 1e-5),
        ("-precision=block8 -graph:tied_embedding=on -int8:smooth=0.5", "onnxruntime", 0.02),
        ("-precision=fp32", "openvino", 1e-5),
    ],
)
def test_other_forms_give_the_same_logits(export, route, backend, limit):
    pytest.importorskip(backend)
    assert tune(**chat(routes=route, backend=backend, tolerance=Tolerance("kl", limit))).loss < limit


@pytest.mark.parametrize("fault", ["a padded batch", "a long text"])
def test_an_engine_that_is_right_only_on_texts_like_the_samples_fails(export, monkeypatch, fault):
    call = front.Front._call

    def spoiled(self, part, inputs):
        mask = inputs["attention_mask"]
        is_an_engine = not hasattr(self.engines[part], "func")
        if is_an_engine and fault == "a padded batch":
            mask = np.ones_like(mask)
        elif is_an_engine:
            mask = mask * (np.arange(mask.shape[1]) < 100)
        return call(self, part, {**inputs, "attention_mask": mask})

    monkeypatch.setattr(front.Front, "_call", spoiled)
    with pytest.raises(GuardFailed, match=fault) as failure:
        tune(**chat(data=[PROMPTS[0], PROMPTS[2]]))
    assert failure.value.verdict == "inaccurate"


def test_a_processor_is_saved_alike_with_and_without_a_network(tmp_path):
    tiny.tokenizer().save_pretrained(tmp_path / "source")
    saved = []
    for offline in (False, True):
        given = hf.AutoTokenizer.from_pretrained(tmp_path / "source", local_files_only=offline)
        prepared_processor(given, SOURCE, None).save_pretrained(tmp_path / "saved")
        saved.append((tmp_path / "saved/tokenizer_config.json").read_text())
    assert saved[0] == saved[1]
