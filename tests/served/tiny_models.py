"""Tiny seeded models of the pretrained examples' classes, saved in the working folder under the same names.

`from_pretrained` takes a folder before it asks the hub. This is the `conftest.py` of the examples' copy.
"""

from pathlib import Path

import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers

HERE = Path(__file__).parent


def rows(name):
    return [line.split("\t") for line in (HERE / name).read_text("utf-8").splitlines()]


def words(texts):
    inner = Tokenizer(models.WordLevel(unk_token="<unk>"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    inner.train_from_iterator(texts, trainers.WordLevelTrainer(special_tokens=["<pad>", "</s>", "<unk>"]))
    inner.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    special = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    return hf.PreTrainedTokenizerFast(tokenizer_object=inner, **special)


def save(name, kind, config, texts, steps=0, inputs=(), labels=None):
    """A score needs a model that is better than a constant, so it learns the examples by heart."""
    torch.manual_seed(0)
    tokenizer = words(texts)
    config.vocab_size = len(tokenizer)
    model = kind(config).eval()
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    batch = tokenizer(inputs, padding=True, return_tensors="pt") if steps else None
    for _ in range(steps):
        optimiser.zero_grad()
        model(input_ids=batch.input_ids, attention_mask=batch.attention_mask, labels=labels(tokenizer)).loss.backward()
        optimiser.step()
    model.save_pretrained(name)
    tokenizer.save_pretrained(name)


def pytest_sessionstart():
    torch.set_num_threads(1)
    config = hf.GPT2Config(n_layer=1, n_embd=16, n_head=2, bos_token_id=1, eos_token_id=1, initializer_range=0.5)
    save("distilbert/distilgpt2", hf.GPT2LMHeadModel, config, [line for (line,) in rows("sentences.txt")])

    labels, texts = zip(*rows("reviews.tsv")[1:], strict=True)
    config = hf.DistilBertConfig(dim=16, hidden_dim=16, n_layers=1, n_heads=2)
    name, truth = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", torch.tensor(list(map(int, labels)))
    save(name, hf.DistilBertForSequenceClassification, config, texts, 30, list(texts), lambda _: truth)
