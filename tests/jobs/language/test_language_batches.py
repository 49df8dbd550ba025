"""However texts are padded, packed and cut into batches, their loss is the one that transformers gives each alone."""

import json
import math
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

import segue
from segue.data.collation import pad
from segue.jobs.language.task import LanguageModel, perplexity

TEXTS = [torch.tensor(ids) for ids in ([4, 9, 2], [11, 3, 3, 8, 5, 14, 2], [6, 2], [7, 13, 10, 12, 2])]
SIZES = {"vocab_size": 16, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
SHARED = SIZES | {"initializer_range": 0.4, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
ROTARY = {"intermediate_size": 16, "num_key_value_heads": 2}
ARCHITECTURES = {
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "llama": ROTARY,
    "opt": {"ffn_dim": 16, "word_embed_proj_dim": 16, "init_std": 0.4, "dropout": 0.0},
    "mixtral": ROTARY | {"num_local_experts": 4},
    "bloom": {},
    "lfm2": ROTARY | {"layer_types": ["conv", "full_attention"]},
}
ADAPTERS = {
    "lora": lambda: peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False),
    "prompt": lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    "prefix": lambda: peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
}
MODELS = [*ARCHITECTURES, "llama+lora", "llama+prompt", "llama+prefix", "gpt2+prompt", "gpt2+prefix"]
ROUTED = {"output_router_logits": True, "router_aux_loss_coef": 0.3}


def tiny(name, **options):
    torch.manual_seed(0)
    architecture, _, adapter = name.partition("+")
    config = transformers.AutoConfig.for_model(architecture, **SHARED, **ARCHITECTURES[architecture], **options)
    model = transformers.AutoModelForCausalLM.from_config(config)
    return peft.get_peft_model(model, ADAPTERS[adapter]()) if adapter else model


def loss_alone(model):
    total = 0
    count = 0
    for ids in TEXTS:
        outputs = model(ids[None], labels=ids[None])
        targets = min(outputs.logits.shape[1] - 1, len(ids))
        total += outputs.loss * targets
        count += targets
    return total / count


def gradient(loss, model):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, trained, materialize_grads=True)])


def padded(side):
    def join(rows, fill):
        return nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=fill, padding_side=side)

    return {"input_ids": join(TEXTS, 2), "attention_mask": join([torch.ones_like(ids) for ids in TEXTS], 0)}


def packed(**fields):
    return {"input_ids": torch.cat(TEXTS)[None]} | fields


def packed_in_two_rows(side):
    rows = [TEXTS[:2], TEXTS[2:]]
    fields = {"input_ids": lambda ids: ids, "position_ids": lambda ids: torch.arange(len(ids))}
    batch = {}
    for name, make in (fields | {"attention_mask": torch.ones_like}).items():
        joined = [torch.cat([make(ids) for ids in row]) for row in rows]
        batch[name] = nn.utils.rnn.pad_sequence(joined, batch_first=True, padding_side=side)
    return batch


POSITIONS = torch.cat([torch.arange(len(ids)) for ids in TEXTS])[None]
NUMBERS = (POSITIONS == 0).cumsum(1)
BATCHES = {
    "right": padded("right"),
    "left": padded("left"),
    "positions": packed(position_ids=POSITIONS),
    "positions and ones": packed(position_ids=POSITIONS, attention_mask=torch.ones_like(POSITIONS)),
    "numbered mask": packed(attention_mask=NUMBERS),
    "seq_idx": packed(seq_idx=NUMBERS.int()),
    "cumulative lengths": packed(cu_seq_lens_q=torch.tensor([0, 3, 10, 12, 17], dtype=torch.int32)),
    "packed and right": packed_in_two_rows("right"),
    "packed and left": packed_in_two_rows("left"),
}


class Recurrent(nn.Module):
    """It takes no mask, and remembers all that came before. `wrap` makes its output of its scores."""

    def __init__(self, wrap=lambda scores: scores):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(16, 8)
        self.memory = nn.GRU(8, 16, batch_first=True)
        self.wrap = wrap

    def forward(self, tokens):
        return self.wrap(self.memory(self.embedding(tokens))[0])


def recurrent_loss_alone():
    model = Recurrent()
    losses = [functional.cross_entropy(model(ids[None])[0, :-1], ids[1:], reduction="none") for ids in TEXTS]
    return torch.cat(losses).mean().item()


def logged(folder, task, samples, **split):
    split = {"dataset": samples, "collate": "pad"} | split
    config = {
        "task": task,
        "data": {"train": split | {"batch_size": 4}, "val": split | {"batch_size": 3}},
        "optimizer": {"type": "sgd", "lr": 0},
        "length": 1,
    }
    lines = (segue.train(config, out=folder / "run").out / "metrics.jsonl").read_text().splitlines()
    return {name: value for line in lines for name, value in json.loads(line).items()}


@pytest.mark.parametrize("name", MODELS)
def test_padded_and_packed_texts_have_the_loss_and_gradient_of_each_alone(name, capsys):
    model = tiny(name)
    wanted = loss_alone(model)
    wanted_gradient = gradient(wanted, model)
    task = LanguageModel(model)
    for form, batch in BATCHES.items():
        loss = task.loss(batch, None)
        assert loss.item() == pytest.approx(wanted.item(), rel=1e-5), form
        assert torch.allclose(gradient(loss, model), wanted_gradient, atol=1e-4), form
        assert perplexity(*task.evaluate(batch, None).outputs) == pytest.approx(wanted.exp().item(), rel=1e-4), form
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize("name", ["llama", "bloom", "lfm2"])
def test_the_flattening_collator_works_with_all_of_its_fields(name):
    collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    model = tiny(name)
    loss = LanguageModel(model).loss(collator([{"input_ids": ids} for ids in TEXTS]), None)
    assert loss.item() == pytest.approx(loss_alone(model).item(), rel=1e-5)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("is_additive", [False, True])
def test_a_mask_of_pairs_keeps_documents_apart(attention, is_additive):
    model = tiny("llama", attn_implementation=attention)
    mask = (NUMBERS == NUMBERS.T).tril()[None, None]
    batch = packed(position_ids=POSITIONS, attention_mask=torch.where(mask, 0, -1e9) if is_additive else mask)
    assert LanguageModel(model).loss(batch, None).item() == pytest.approx(loss_alone(model).item(), rel=1e-5)


@pytest.mark.parametrize(("name", "form"), [("llama", "left"), ("opt", "left"), ("llama", "positions")])
def test_a_batch_that_the_model_handles_itself_is_not_rearranged(name, form):
    model = tiny(name)
    assert torch.equal(LanguageModel(model).predict(BATCHES[form]), model(**BATCHES[form], use_cache=False).logits)


def test_left_padding_can_be_left_in_place():
    model = tiny("gpt2")
    scores = LanguageModel(model, move_left_padding=False).predict(BATCHES["left"])
    assert torch.equal(scores, model(**BATCHES["left"], use_cache=False).logits)


@pytest.mark.parametrize("name", ["gpt2", "llama+prompt"])
def test_predictions_line_up_with_the_batch(name):
    model = tiny(name)
    scores = LanguageModel(model).predict(BATCHES["left"])
    assert torch.allclose(scores[0, -3:], model(TEXTS[0][None]).logits[0, -3:], atol=1e-5)


def test_a_row_of_nothing_but_padding_counts_nowhere():
    model = tiny("gpt2")
    batch = {name: functional.pad(field, (0, 0, 1, 0)) for name, field in BATCHES["left"].items()}
    assert LanguageModel(model).loss(batch, None).item() == pytest.approx(loss_alone(model).item(), rel=1e-5)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda scores: scores,
        lambda scores: (scores, scores[:, -1]),
        lambda scores: (scores.detach().sum(), scores),
        lambda scores: {"logits": scores},
        lambda scores: SimpleNamespace(logits=scores),
    ],
)
def test_a_plain_module_gets_each_text_alone(wrap, capsys):
    task = LanguageModel(Recurrent(wrap))
    for form, batch in BATCHES.items():
        assert task.loss(batch, None).item() == pytest.approx(recurrent_loss_alone(), rel=1e-5), form
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize("micro_batch_size", [1, 4])
@pytest.mark.parametrize(
    "sample",
    [
        lambda ids: ids,
        lambda ids: (ids,),
        lambda ids: {"input_ids": ids.tolist()},
        lambda ids: {"input_ids": ids, "labels": ids},
        lambda ids: {"input_ids": ids, "attention_mask": torch.ones_like(ids)},
        lambda ids: {"input_ids": ids, "position_ids": torch.arange(len(ids))},
    ],
)
def test_what_pad_adds_is_not_learnt(tmp_path, capsys, sample, micro_batch_size):
    model = tiny("gpt2")
    wanted = loss_alone(model).item()
    split = {"collate": {"type": "pad", "value": 2}, "micro_batch_size": micro_batch_size}
    values = logged(tmp_path, {"type": "language_model", "model": model}, [sample(ids) for ids in TEXTS], **split)
    losses = [values["train/loss"], values["val/loss"], math.log(values["val/perplexity"])]
    assert losses == pytest.approx([wanted] * 3, rel=1e-5)
    assert "padding" not in capsys.readouterr().err


def test_padding_is_marked_in_workers_and_for_a_task_object(tmp_path):
    values = logged(tmp_path, LanguageModel(Recurrent()), TEXTS, workers=1)
    assert values["train/loss"] == pytest.approx(recurrent_loss_alone(), rel=1e-5)


class Doubled(LanguageModel):
    def predict(self, batch):
        return 2 * super().predict(batch)


def test_a_subclass_keeps_its_batches_and_is_told_of_unmarked_padding(tmp_path, capsys):
    logged(tmp_path, Doubled(Recurrent()), TEXTS)
    assert "Give each sample an `attention_mask`" in capsys.readouterr().err


def test_the_loss_uses_the_predictions_of_a_subclass():
    wanted = LanguageModel(Recurrent(lambda scores: 2 * scores)).loss(BATCHES["left"], None)
    assert Doubled(Recurrent()).loss(BATCHES["left"], None).item() == pytest.approx(wanted.item())


def test_a_subclass_may_name_its_inputs_as_it_likes():
    class Renamed(LanguageModel):
        def predict(self, batch):
            return self.model(batch["words"])

    ids = BATCHES["right"]["input_ids"]
    batch = {"words": ids, "labels": ids.where(BATCHES["right"]["attention_mask"] == 1, -100)}
    assert Renamed(Recurrent()).loss(batch, None).item() == pytest.approx(recurrent_loss_alone(), rel=1e-5)


def test_pad_fills_a_mask_with_zeros_unless_it_marks_what_to_leave_out():
    for real, wanted in ((1, [1, 0]), (0, [0, 1])):
        samples = [{"attention_mask": [real]}, {"attention_mask": [real, real]}]
        assert pad(samples, value=1)["attention_mask"][0].tolist() == wanted


@pytest.mark.parametrize("name", ["mixtral", "mixtral+prompt"])
def test_a_routers_loss_is_trained_as_the_model_weights_it(name):
    model = tiny(name, **ROUTED)
    batch = BATCHES["right"]
    wanted = model(**batch, labels=batch["input_ids"].where(batch["attention_mask"] == 1, -100)).loss
    wanted_gradient = gradient(wanted, model)
    for form, batch in BATCHES.items():
        loss = sum(LanguageModel(model).loss(batch, None).values())
        assert loss.item() == pytest.approx(wanted.item(), rel=1e-5), form
        assert torch.allclose(gradient(loss, model), wanted_gradient, atol=1e-4), form


def test_a_router_counts_no_padding_and_stays_out_of_the_perplexity(tmp_path):
    model = tiny("mixtral", **ROUTED)
    wanted = 0.3 * model(**BATCHES["right"]).aux_loss.item()
    values = logged(tmp_path, {"type": "language_model", "model": model}, TEXTS)
    assert values["train/loss/auxiliary"] == pytest.approx(wanted, rel=1e-5)
    assert values["val/perplexity"] == pytest.approx(loss_alone(tiny("mixtral")).exp().item(), rel=1e-4)


def test_a_plain_models_loss_is_named_in_a_warning_until_it_is_trained(tmp_path, capsys):
    model = Recurrent(lambda scores: (scores, scores.mean() * 0 + 5))
    LanguageModel(model).loss(BATCHES["right"], None)
    assert "task.output_losses=[1]" in capsys.readouterr().err

    task = {"type": "language_model", "model": model, "output_losses": [1], "loss_weights": {"1": 0.1}}
    assert logged(tmp_path, task, TEXTS)["train/loss"] == pytest.approx(recurrent_loss_alone() + 0.5, rel=1e-5)
    assert "output_losses" not in capsys.readouterr().err


def test_a_field_that_the_model_takes_reaches_it():
    model = tiny("gpt2")
    ids = TEXTS[1][None]
    batch = {"input_ids": ids, "token_type_ids": ids % 2, "position_ids": 2 * torch.arange(7)[None]}
    wanted = model(**batch, labels=ids, use_cache=False).loss.item()
    assert LanguageModel(model).loss(batch, None).item() == pytest.approx(wanted)


def test_fields_move_with_their_tokens_and_rows():
    class Conditioned(Recurrent):
        def forward(self, tokens, style, copies):
            assert torch.equal(tokens, copies) and style.tolist() == [5, 5, 8, 8]
            return super().forward(tokens)

    batch = BATCHES["packed and left"]
    LanguageModel(Conditioned()).loss(batch | {"style": torch.tensor([5, 8]), "copies": batch["input_ids"]}, None)


@pytest.mark.parametrize("make", [Recurrent, lambda: tiny("llama"), lambda: tiny("llama+lora")])
def test_a_tensor_that_the_model_cannot_take_is_named_once(make, capsys):
    task = LanguageModel(make())
    batch = BATCHES["right"] | {"loss_mask": BATCHES["right"]["attention_mask"], "source": list("abcd")}
    task.loss(batch, None)
    task.loss(batch, None)
    said = capsys.readouterr().err
    assert said.count("'loss_mask' is left out") == 1 and "source" not in said


@pytest.mark.parametrize(
    "field", [{"attention_mask": torch.tensor([[1, 0, 1]])}, {"position_ids": torch.tensor([[0, 4, 5]])}]
)
def test_a_gap_that_the_model_cannot_be_told_of_is_named(field, capsys):
    LanguageModel(Recurrent()).loss({"input_ids": TEXTS[0][None]} | field, None)
    assert f"{next(iter(field))!r} is left out" in capsys.readouterr().err


def test_scores_and_batches_of_another_form_are_refused():
    with pytest.raises(segue.InputError, match=r"shape \(4, 1, 16\) for tokens of the shape \(4, 7\)"):
        LanguageModel(Recurrent(lambda scores: scores[:, -1:])).loss(BATCHES["right"], None)
    with pytest.raises(segue.InputError, match="mapping with `input_ids`"):
        LanguageModel(Recurrent()).loss((TEXTS[0][None], TEXTS[0][None]), None)
