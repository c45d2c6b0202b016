"""Tiny seeded models of `transformers`' classes, with samples and a tokenizer for them."""

import numpy as np
import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers

from pytest_gpt import Generate, Tolerance

WORDS = 96
TEMPLATE = "{% for message in messages %}w3 {{ message.content }} {% endfor %}w4"
_TOKENS = {"vocab_size": WORDS, "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 1}
_DECODER = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 600,
    "initializer_range": 0.2,
}
_BOTH_SIDES = {"d_model": 32, "init_std": 0.2, "decoder_start_token_id": 2} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 32}.items()
}
_WHISPER = {"num_mel_bins": 8, "max_source_positions": 10, "max_target_positions": 64}
_CLASSES = {
    "llama": ("LlamaForCausalLM", _DECODER | {"tie_word_embeddings": True}),
    "gpt2": ("GPT2LMHeadModel", {"n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": 99, "initializer_range": 0.3}),
    "mixtral": ("MixtralForCausalLM", _DECODER | {"num_local_experts": 3, "sliding_window": 4}),
    "opt": ("OPTForCausalLM", _DECODER | {"ffn_dim": 64, "word_embed_proj_dim": 64, "init_std": 0.2}),
    "t5": ("T5ForConditionalGeneration", {"d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2}),
    "whisper": ("WhisperForConditionalGeneration", _BOTH_SIDES | _WHISPER | {"begin_suppress_tokens": None}),
}
NAMES = list(_CLASSES)


def model(name, seed=0, **changes):
    class_name, sizes = _CLASSES[name]
    kind = getattr(hf, class_name)
    if name == "t5":
        sizes = sizes | {"decoder_start_token_id": 0}
    torch.manual_seed(seed)
    return kind(kind.config_class(**_TOKENS | sizes | changes)).eval()


def tokenizer():
    words = ["<pad>", "</s>", *(f"w{number}" for number in range(2, WORDS))]
    inner = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, unk_token="w2"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="<pad>", eos_token="</s>", chat_template=TEMPLATE
    )


def tensors(source, seed, rows=1, length=6):
    """The arguments of `generate()`. Each row after the first has one more token of padding."""
    rng = np.random.default_rng(seed)
    if source.main_input_name != "input_ids":
        return {"input_features": torch.tensor(rng.normal(size=(rows, 8, 20)).astype("f"))}
    mask = np.arange(length) >= np.arange(rows)[:, None]
    if source.config.is_encoder_decoder:
        mask = mask[:, ::-1]
    ids = rng.integers(3, WORDS, (rows, length)) * mask
    return {"input_ids": torch.tensor(ids), "attention_mask": torch.tensor(mask.astype(int))}


def guard(source, **changes):
    """The keywords of a guard."""
    return {
        "model": source,
        "run": Generate(max_new_tokens=5),
        "data": [tensors(source, seed, length=3 + seed) for seed in range(3)],
        "tolerance": Tolerance("kl", 1e-5),
        "routes": "-graph:cache_in_place=on -ort:intra_op_num_threads=1",
        "backend": "onnxruntime",
        **changes,
    }


WAYS = {
    "greedy": (1, {}),
    "sampling": (1, {"do_sample": True}),
    "beams": (2, {"num_beams": 3}),
    "a padded batch": (3, {}),
    "no cache": (1, {"use_cache": False}),
}


def differing_ways(source, tuned):
    """The ways to generate in which the two models write other tokens."""
    found = []
    for way, (rows, keywords) in WAYS.items():
        written = []
        for side in (source, tuned):
            torch.manual_seed(0)
            written.append(side.generate(**tensors(source, 9, rows, length=11), max_new_tokens=12, **keywords))
        if not torch.equal(*written):
            found.append(way)
    return found
