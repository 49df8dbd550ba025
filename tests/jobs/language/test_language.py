import math

import pytest
import torch
from helpers import lines, write

import segue
from segue.jobs.language.task import LanguageModel, perplexity


def tiny_gpt(folder="gpt"):
    import tokenizers
    import transformers

    words = {word: number for number, word in enumerate(["?", "a", "b", "c", "d"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    sizes = {"vocab_size": 5, "n_positions": 16, "n_embd": 16, "n_layer": 1, "n_head": 2}
    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    model.save_pretrained(folder)
    return model.eval()


def test_the_language_model_counts_real_tokens_as_transformers_does():
    task = LanguageModel(tiny_gpt())
    batch = {"input_ids": torch.tensor([[1, 2, 3, 4], [4, 3, 0, 0]])}
    batch["attention_mask"] = (batch["input_ids"] != 0).long()
    theirs = task.model(**batch, labels=batch["input_ids"].where(batch["attention_mask"] == 1, -100)).loss.item()
    assert task.count(batch) == 4 and task.loss(batch, None).item() == pytest.approx(theirs)
    assert perplexity(*task.evaluate(batch, None).outputs) == pytest.approx(math.exp(theirs))


def test_the_language_model_recipe_learns_and_continues_a_text(monkeypatch):
    tiny_gpt()
    write("input.txt", "\ufeff" + "a b c d\r\n" * 500)
    monkeypatch.setenv("DATA", ".")
    changes = ["task.model.name=gpt", "data.train.dataset.length=7", "optimizer.lr=0.02", "evaluate.every=30"]
    segue.train("shakespeare", changes, out="run")
    assert lines("run", "val/perplexity")[-1] < 1.5
    predictor = segue.load("run", "predictor={type: continuation, tokens: 3}")
    assert predictor(write("prompt.txt", "a b")) == [{"file": "prompt.txt", "text": "c d a"}]
