"""Language models as they are published for generation: with position ids and a cache."""

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import models
import onnxtrain
from architectures import TEXT, VOCABULARY, left_padded_tokens, padded_tokens
from support import assert_gradients_match, under_first_names

CACHE = ["past_key_values.0.key", "past_key_values.0.value"]


class Generator(nn.Module):
    def __init__(self):
        super().__init__()
        config = transformers.GPT2Config(vocab_size=VOCABULARY, n_embd=12, n_layer=1, n_head=2)
        self.model = transformers.GPT2LMHeadModel(config).eval()

    def forward(self, input_ids, attention_mask, position_ids=None, key=None, value=None):
        cache = transformers.DynamicCache()
        if key is not None:
            cache.update(key, value, 0)
        if position_ids is None:
            position_ids = attention_mask.cumsum(1) - attention_mask
        logits = self.model(
            input_ids, cache, attention_mask=attention_mask, position_ids=position_ids
        ).logits
        return logits if key is None else (logits, cache.layers[0].keys, cache.layers[0].values)


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    torch.manual_seed(0)
    module, ids = Generator().eval(), torch.ones(2, 3).long()
    inputs = ids, torch.ones(2, 7).long(), ids, torch.randn(2, 2, 4, 6), torch.randn(2, 2, 4, 6)
    axes = {"input_ids": TEXT, "attention_mask": {0: "batch", 1: "total"}, "position_ids": TEXT}
    axes |= {name: {0: "batch", 2: "past"} for name in CACHE}
    path = tmp_path_factory.mktemp("decoder") / "model.onnx"
    outputs = ["logits", "present.0.key", "present.0.value"]
    return module, models.export(module, inputs, path, axes, output_names=outputs)


def next_token_loss(mask):
    def loss(logits, labels):
        kept = (mask[:, 1:] & mask[:, :-1]).bool()
        return nn.functional.cross_entropy(logits[:, :-1][kept], labels[:, 1:][kept])

    return loss


@pytest.mark.parametrize("make_inputs", [padded_tokens, left_padded_tokens])
def test_causal_lm_needs_only_ids_and_a_mask(decoder, make_inputs):
    module, path = decoder
    trainer = onnxtrain.Trainer(path, "causal_lm")
    for size in (0, 1):
        ids, mask = make_inputs(size)
        gradients = under_first_names(trainer.in_module_terms(trainer.gradients(ids, mask)), module)
        assert_gradients_match(gradients, module, next_token_loss(mask), (ids, mask, ids))


def test_the_loss_is_that_of_transformers(decoder):
    module, path = decoder
    trainer = onnxtrain.Trainer(path, "causal_lm")
    ids = torch.randint(0, VOCABULARY, (3, 9))
    assert trainer.eval_step(ids) == pytest.approx(module.model(ids, labels=ids).loss.item(), 1e-5)
    answers = torch.where(torch.arange(9) < 4, -100, ids)
    positions = torch.arange(5, 14).expand(3, 9)
    expected = module.model(ids, labels=answers, position_ids=positions).loss.item()
    ours = trainer.eval_step(input_ids=ids, labels=answers, position_ids=positions)
    assert ours == pytest.approx(expected, 1e-5)


def test_fit_learns_to_count_from_ids_alone(decoder):
    ids = (np.arange(64)[:, None] + np.arange(8)) % 20
    trainer = onnxtrain.Trainer(decoder[1], "causal_lm", onnxtrain.optim.AdamW(lr=0.01))
    history = trainer.fit({"tokens": ids}, epochs=30, batch_size=24, progress=False)
    assert history[-1]["accuracy"] == 1


def test_labels_equal_to_the_input_are_refused(decoder):
    ids, mask = padded_tokens(1)
    trainer = onnxtrain.Trainer(decoder[1])
    for labels in (ids, torch.where(mask == 1, ids, -100)):
        with pytest.raises(onnxtrain.Error, match=r"copy its input.*causal_lm"):
            trainer.train_step(ids, mask, labels)
    assert trainer.train_step(ids, mask, ids.roll(-1, 1)) > 0
    assert onnxtrain.Trainer(decoder[1], as_written="copy_check").train_step(ids, mask, ids) > 0


def test_mistakes_are_named(decoder):
    ids, mask = padded_tokens(0)
    trainer = onnxtrain.Trainer(decoder[1], "causal_lm")
    with pytest.raises(onnxtrain.Error, match="attention mask value"):
        trainer.train_step(ids, ids)
    with pytest.raises(onnxtrain.Error, match="at least two tokens"):
        trainer.train_step(ids[:, :1])
    with pytest.raises(onnxtrain.Error, match="is not empty, so all other inputs"):
        trainer.train_step(ids, **{name: torch.ones(3, 2, 1, 6) for name in CACHE})
    with pytest.raises(onnxtrain.Error, match="'position_ids' is missing"):
        onnxtrain.Trainer(decoder[1], "causal_lm", as_written="decoder_inputs").train_step(
            ids, mask
        )
