"""Ignored labels and padded tokens are skipped, but only where that changes nothing."""

import subprocess

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

import models
import onnxtrain
from architectures import MASKED_TEXT, SIZES, TEXT, VOCABULARY, Logits, loss_of
from onnxtrain import api, artifacts
from support import assert_gradients_match, matmul_flops, under_first_names

LOWEST = torch.finfo(torch.float32).min
MASKS = {
    "right": ["111111111", "111000000", "100000000", "111110000"],
    "left": ["000000111", "111111111", "000011111"],
    "holes": ["110110000", "001010100", "100000001"],
    "empty row": ["111100000", "000000000", "110000000"],
}


class Encoder(nn.Module):
    """Two layers whose mask adds `hiding`, and a head of the given kind."""

    def __init__(self, head, hiding=LOWEST, mixer=None):
        super().__init__()
        self.kind, self.hiding, self.mixer = head, hiding, mixer
        self.embedding = nn.Embedding(VOCABULARY, 16)
        self.inner = nn.ModuleList(nn.Linear(16, 48) for _ in range(2))
        self.outer = nn.ModuleList(nn.Linear(16, 16) for _ in range(2))
        self.head = nn.Linear(16, 40)

    def forward(self, ids, mask):
        x = self.embedding(ids)
        bias = self.bias(mask).to(x.dtype)
        for inner, outer in zip(self.inner, self.outer, strict=True):
            q, k, v = inner(x).view(ids.shape[0], -1, 6, 8).transpose(1, 2).split(2, 1)
            seen = (q @ k.transpose(2, 3) + bias).softmax(-1) @ v
            x = x + outer(seen.transpose(1, 2).flatten(2))
            # Without an epsilon, so that a row of zeros would give NaN.
            x = x / x.square().mean(-1, keepdim=True).sqrt()
        if isinstance(self.mixer, nn.Conv1d):
            x = self.mixer(x.transpose(1, 2)).transpose(1, 2)
        elif self.mixer:
            x = self.mixer(x)[0]
        return self.head(self.pooled(x, mask))

    def bias(self, mask):
        return torch.where(mask[:, None, None] == 0, self.hiding, 0.0)

    def pooled(self, x, mask):
        if self.kind == "masked mean":
            return (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)
        if self.kind == "last":
            return x[torch.arange(mask.shape[0]), (mask.sum(1) - 1).clamp(min=0)]
        return x[:, 0] if self.kind == "first" else x.mean(1) if self.kind == "mean" else x


class CausalWithLearnedBias(Encoder):
    def __init__(self):
        super().__init__("tokens")
        self.learned = nn.Parameter(torch.randn(2, 9, 9))

    def bias(self, mask):
        length = mask.shape[1]
        future = torch.full((length, length), -torch.inf).triu(1)
        return super().bias(mask) + (self.learned[:, :length, :length] + future)


def inputs_for(rows):
    mask = torch.tensor([[int(digit) for digit in row] for row in rows])
    return torch.randint(1, VOCABULARY, mask.shape), mask


def batch_for(module, rows):
    ids, mask = inputs_for(rows)
    logits = module(ids, mask)
    labels = torch.randint(0, logits.shape[-1], logits.shape[:-1])
    return ids, mask, labels.masked_fill(mask == 0, -100) if labels.ndim == 2 else labels


def exported(module, folder):
    return models.export(module, inputs_for(MASKS["right"]), folder / "model.onnx", MASKED_TEXT)


def both(path, loss="cross_entropy", **options):
    return [onnxtrain.Trainer(path, loss, skip_padding=on, **options) for on in (True, False)]


def assert_same(ours, expected):
    whole = np.sqrt(sum(np.sum(gradient**2) for gradient in expected.values()))
    assert whole > 0
    for name, gradient in expected.items():
        assert np.linalg.norm(ours[name] - gradient) < 1e-6 * whole, name


def share_of_work(trainers, batch):
    """Of the trainer that skips, once its results are found equal to the other's."""
    skipping, plain = trainers
    assert_same(skipping.gradients(*batch), plain.gradients(*batch))
    assert skipping.eval_step(*batch) == pytest.approx(plain.eval_step(*batch), rel=1e-6)
    return matmul_flops(skipping, batch) / matmul_flops(plain, batch)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("hiding", [LOWEST, -torch.inf, -1e9])
@pytest.mark.parametrize("head", ["first", "last", "masked mean", "tokens"])
def test_encoders_skip_what_their_mask_hides(head, hiding, tmp_path):
    module = Encoder(head, hiding)
    trainers = both(exported(module, tmp_path))
    for name, rows in MASKS.items():
        if name == "empty row" and hiding == -torch.inf:
            continue  # PyTorch gives NaN too.
        batch = batch_for(module, rows)
        assert share_of_work(trainers, batch) < (0.7 if name == "right" else 1.001), name
        # In float64 the scores of an empty row would not vanish beside -1e9.
        if name != "empty row" or hiding == LOWEST:
            assert_gradients_match(trainers[0].gradients(*batch), module, loss_of, batch)


def test_a_mask_that_scores_can_outweigh_proves_nothing(tmp_path):
    module = Encoder("tokens", hiding=-10000.0)
    module.embedding.weight.data[0] *= 1e6
    ids, mask, labels = batch_for(module, MASKS["right"])
    loud = ids * mask
    assert not torch.allclose(module(loud, mask)[:, 0], module(ids, mask)[:, 0])
    path = exported(module, tmp_path)
    assert 0.7 < share_of_work(both(path), (loud, mask, labels)) < 1
    assert "is above -1e9, so a large score could outweigh it" in inspected(path)


def test_a_second_mask_in_a_learned_bias_can_leave_only_padding_to_see(tmp_path):
    module = CausalWithLearnedBias()
    path = exported(module, tmp_path)
    batch = batch_for(module, MASKS["left"])
    batch[2][0, 5] = 3  # The last of the padding predicts the first real token.
    assert share_of_work(both(path), batch) < 1
    assert "is mixed into its learned bias" in inspected(path)


@pytest.mark.parametrize(
    ("head", "mixer", "reader"),
    [
        ("mean", None, "ReduceMean"),
        ("first", nn.Conv1d(16, 16, 5, padding=2), "Conv"),
        ("first", nn.GRU(16, 8, batch_first=True, bidirectional=True), "GRU"),
    ],
)
def test_nothing_is_skipped_before_what_mixes_tokens(head, mixer, reader, tmp_path):
    module = Encoder(head, mixer=mixer)
    path = exported(module, tmp_path)
    assert share_of_work(both(path), batch_for(module, MASKS["right"])) == 1
    assert f"({reader}) reads every token" in inspected(path)


def test_a_padded_token_with_a_label_is_kept(tmp_path):
    module = Encoder("tokens")
    trainers = both(exported(module, tmp_path))
    batch = batch_for(module, MASKS["right"])
    least = share_of_work(trainers, batch)
    batch[2][1, 6] = 3
    assert least < share_of_work(trainers, batch) < 1
    assert_gradients_match(trainers[0].gradients(*batch), module, loss_of, batch)
    batch[2].fill_(-100)
    assert all(np.all(gradient == 0) for gradient in trainers[0].gradients(*batch).values())


def test_bad_data_in_the_padding_is_still_refused(tmp_path):
    module = Encoder("tokens")
    ids, mask, labels = batch_for(module, MASKS["right"])
    ids[2, 8] = VOCABULARY
    with pytest.raises(onnxtrain.Error, match=r"at \[2, 8\] is out of range"):
        onnxtrain.Trainer(exported(module, tmp_path)).train_step(ids, mask, labels)


def bert(kind, dropout=0.0):
    config = transformers.BertConfig(vocab_size=VOCABULARY, num_labels=5, **SIZES)
    config.hidden_dropout_prob = config.attention_probs_dropout_prob = dropout
    return Logits(getattr(transformers, f"BertFor{kind}")(config), *MASKED_TEXT)


@pytest.mark.parametrize("kind", ["SequenceClassification", "TokenClassification", "MaskedLM"])
def test_dropout_draws_what_it_would_without_skipping(kind, tmp_path):
    module = bert(kind, dropout=0.3)
    trainers = both(exported(module, tmp_path), threads=2)
    long_rows = ["1" * length + "0" * (150 - length) for length in (150, 70, 3)]
    for rows in [*MASKS.values(), long_rows, [row[::-1] for row in long_rows[1:]]]:
        share = share_of_work(trainers, batch_for(module, rows))
        assert share < 0.7 or rows not in (MASKS["right"], long_rows)


def test_ignored_labels_never_reach_the_head(tmp_path):
    module = bert("MaskedLM")
    path = exported(module, tmp_path)
    trainer = onnxtrain.Trainer(path)
    batch = batch_for(module, MASKS["right"])
    batch[2][:, 1:] = -100
    with trainer.profile() as profile:
        gradients = trainer.gradients(*batch)
    assert_gradients_match(under_first_names(gradients, module), module, loss_of, batch)
    assert any(kernel.shapes.endswith(f"-> [1, 4, {VOCABULARY}]") for kernel in profile.kernels)
    assert "Tokens that the loss ignores skip the last 5 linear layers" in inspected(path)
    assert "Tokens that attention's mask hides skip 9 linear layers" in inspected(path)


def test_a_new_count_of_tokens_is_no_new_trace(tmp_path):
    module = Encoder("tokens")
    skipping, plain = both(exported(module, tmp_path), optimizer=onnxtrain.optim.SGD(0.01))
    random = np.random.default_rng(0)
    for length in [12] * 30 + [5, 30, 12]:
        reals = [length] * 3 if skipping.step % 10 == 0 else random.integers(1, length + 1, 3)
        batch = batch_for(module, ["1" * real + "0" * (length - real) for real in reals])
        assert skipping.train_step(*batch) == pytest.approx(plain.train_step(*batch), rel=1e-5)
    assert skipping.compilations == 1


class WithLoss(nn.Module):
    def __init__(self, inner, loss):
        super().__init__()
        self.inner, self.loss = inner, loss

    def forward(self, ids, mask, labels):
        return self.loss(self.inner(ids, mask), labels)


def transposed_loss(logits, labels):
    return functional.cross_entropy(logits.transpose(1, 2), labels)


def flat_loss(logits, labels):
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def shifted_loss(logits, labels):
    return flat_loss(logits[:, :-1], labels[:, 1:])


@pytest.mark.parametrize("loss", [transposed_loss, flat_loss, shifted_loss])
def test_module_skips_with_the_loss_in_the_file(loss, tmp_path):
    module = Encoder("tokens")
    ids, mask, labels = batch = batch_for(module, MASKS["right"])
    whole, axes = WithLoss(module, loss), MASKED_TEXT | {"labels": TEXT}
    path = models.export(whole, batch, tmp_path / "model.onnx", axes)
    names = [name for name, _ in whole.named_parameters()]
    artifacts.generate_artifacts(path, names, artifact_directory=tmp_path)

    def gradients(**options):
        state = api.CheckpointState.load_checkpoint(tmp_path / "checkpoint")
        # A token that only the padding has. What is skipped cannot spread its NaN.
        table = state.parameters["inner.embedding.weight"]
        table.data = np.where(np.arange(VOCABULARY)[:, None] == 0, np.nan, table.data)
        step = api.Module(tmp_path / "training_model.onnx", state, **options)
        step((ids * mask).numpy(), mask.numpy(), labels.numpy())
        return {name.removeprefix("inner."): state.parameters[name].grad for name in names}

    assert_gradients_match(gradients(), module, loss, batch)
    assert np.isnan(gradients(skip_padding=False)["inner.0.weight"]).any()


def inspected(path):
    command = ["onnxtrain", "inspect", path]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout
