"""Adapters on plain ONNX files, against PEFT, PyTorch and ONNX Runtime."""

import copy
import json
import subprocess
from pathlib import Path

import numpy as np
import onnx
import peft
import pytest
import safetensors.numpy
import torch
import transformers
from onnxruntime.quantization import QuantFormat
from torch import nn

import models
import onnxtrain
from onnxtrain import LoRA
from onnxtrain.optim import SGD, AdamW
from quantized_models import quantize, quantize_weights
from support import examples, normal, parse, run_in_onnxruntime, state_of
from test_c_api import Library

pytestmark = [
    pytest.mark.usefixtures("project"),
    pytest.mark.filterwarnings("ignore::UserWarning:peft"),
]

VOCABULARY = 40
IDS = torch.randint(0, VOCABULARY, (3, 7), generator=torch.Generator().manual_seed(0))
MASK = torch.ones_like(IDS)
TEXT = {name: {0: "batch", 1: "length"} for name in ("input_ids", "attention_mask")}


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.lm = model

    def forward(self, input_ids, attention_mask):
        return self.lm(input_ids=input_ids, attention_mask=attention_mask, use_cache=False).logits


def llama():
    sizes = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 24}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.2}
    return models.Llama(vocab_size=VOCABULARY, **sizes, **heads).model


def gpt2():
    sizes = {"n_embd": 12, "n_layer": 1, "n_head": 2, "n_positions": 16, "initializer_range": 0.2}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=VOCABULARY, **sizes))


# Each has a head that is tied to its embedding.
DECODERS = {
    "llama": (llama, ["q_proj", "v_proj", "lm_head"], {}),
    "llama, folded": (llama, ["q_proj", "down_proj", "lm_head"], {"do_constant_folding": True}),
    "llama, dynamo": (llama, ["q_proj", "v_proj", "lm_head"], {"exporter": "dynamo"}),
    "gpt2": (gpt2, ["c_attn", "c_proj"], {}),
}


@pytest.fixture(scope="module", params=DECODERS)
def decoder(request, tmp_path_factory):
    torch.manual_seed(0)
    build, targets, options = DECODERS[request.param]
    model, path = build().eval(), tmp_path_factory.mktemp("decoder") / "model.onnx"
    models.export(Logits(model).eval(), (IDS, MASK), path, TEXT, **options)
    return model, path, targets


def peft_model(model, targets, **settings):
    """B starts random, so that both matrices have a gradient."""
    config = peft.LoraConfig(r=3, lora_alpha=5, target_modules=targets, **settings)
    config.init_lora_weights = False
    return peft.get_peft_model(copy.deepcopy(model), config)


def lora_for(targets):
    return LoRA(3, 5, targets=[f"*{name}" for name in targets])


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, torch.as_tensor(theirs).detach(), rtol=1e-4, atol=2e-5)


def outline(path):
    graph = onnx.load(path).graph
    nodes = [(node.op_type, list(node.input), list(node.output)) for node in graph.node]
    return nodes, [(tensor.name, tensor.data_type) for tensor in graph.initializer]


def test_training_follows_peft_and_peft_loads_the_result(decoder):
    model, path, targets = decoder
    theirs = peft_model(model, targets)
    theirs.save_pretrained("start")
    trainer = onnxtrain.Trainer(path, "causal_lm", AdamW(lr=0.01), lora=lora_for(targets))
    trainer.load_adapter("start")
    optimizer = torch.optim.AdamW([p for p in theirs.parameters() if p.requires_grad], lr=0.01)
    for _ in range(5):
        loss = theirs(IDS, labels=IDS).loss
        assert trainer.train_step(IDS) == pytest.approx(loss.item(), 1e-5)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    trainer.save_adapter("end", root="lm")
    expected = theirs(IDS).logits
    assert_close(
        peft.PeftModel.from_pretrained(copy.deepcopy(model), "end")(IDS).logits.detach(), expected
    )
    config = json.loads(Path("end/adapter_config.json").read_text())
    assert config["fan_in_fan_out"] == theirs.peft_config["default"].fan_in_fan_out
    for merge in (True, False):
        trainer.export("trained.onnx", merge_adapters=merge)
        onnx.checker.check_model("trained.onnx", full_check=True)
        assert ("lora" in str(outline("trained.onnx"))) != merge
        assert_close(run_in_onnxruntime("trained.onnx", IDS, MASK), expected)


class Mixed(nn.Module):
    """A layer that is called twice, two that share a weight, and a detached input."""

    def __init__(self):
        super().__init__()
        self.twice, self.left, self.right = (nn.Linear(6, 6) for _ in range(3))
        self.right.weight = self.left.weight
        self.norm, self.head = nn.LayerNorm(6), nn.Linear(6, 3)

    def forward(self, x):
        x = self.twice(self.twice(x).tanh())
        return self.head(self.norm(self.left(x) * self.right(x.cos().detach())))


@pytest.mark.parametrize("exporter", ["legacy", "dynamo"])
def test_shared_layers_and_other_trained_tensors(exporter):
    torch.manual_seed(0)
    model, x = Mixed().eval(), torch.randn(4, 5, 6)
    model.norm.weight.data.normal_()
    model.norm.bias.data.normal_()
    models.export(model, [x], "mixed.onnx", {"x": {0: "batch"}}, exporter)
    targets = ["twice", "left", "right"]
    theirs = peft_model(model, targets, modules_to_save=["head"])
    with torch.no_grad():
        theirs.head.modules_to_save["default"].weight.normal_()
    theirs.save_pretrained("start")
    settings = {"lora": lora_for(targets), "trainable": ["head.*", "twice.bias"]}
    trainer = onnxtrain.Trainer("mixed.onnx", "mse", SGD(0.1), **settings)
    trainer.load_adapter("start")
    y = torch.randn(4, 5, 3)
    loss = nn.functional.mse_loss(theirs(x), y)
    assert trainer.eval_step(x, y) == pytest.approx(loss.item(), 1e-5)
    if exporter == "dynamo":  # The other does not record a detach.
        loss.backward()
        gradient = trainer.gradients(x, y)["twice.lora_B.weight"]
        assert_close(gradient, theirs.twice.lora_B["default"].weight.grad)

    trainer.train_step(x, y)
    trainer.save_adapter("end")
    trainer.export("trained.onnx")
    onnx.checker.check_model("trained.onnx", full_check=True)
    result = peft.PeftModel.from_pretrained(copy.deepcopy(model), "end")
    assert result.peft_config["default"].modules_to_save == ["head"]
    assert_close(run_in_onnxruntime("trained.onnx", x), result(x))
    assert trainer.eval_step(x, y) == pytest.approx(((result(x) - y) ** 2).mean().item(), 1e-5)
    with pytest.raises(onnxtrain.Error, match=r"changes '(head|twice).*Put that in trainable"):
        onnxtrain.Trainer("mixed.onnx", "mse", lora=lora_for(targets)).load_adapter("end")


QUANTIZERS = {
    "MatMulNBits": lambda model: quantize_weights(model, bits=8, is_symmetric=True),
    "DequantizeLinear": lambda model: quantize_weights(
        model, quant_format=QuantFormat.QDQ, is_symmetric=True
    ),
    "MatMulInteger": lambda model: quantize(model, Path(), static=False),
}


@pytest.fixture(scope="module", params=["legacy", "dynamo"])
def on_a_grid(request, tmp_path_factory):
    """Rounding in blocks, to four bits or more, leaves its weights as they are."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 8, bias=False)).eval()
    for layer in model[::2]:
        layer.weight.data = torch.randint(-7, 8, layer.weight.shape) / 32
        layer.weight.data[:, ::32] = -8 / 32
    path = tmp_path_factory.mktemp("grid") / "model.onnx"
    options = {"do_constant_folding": True, "opset_version": 20}
    models.export(model, [torch.ones(2, 5, 32)], path, {"x": {0: "n"}}, request.param, **options)
    return model, path


@pytest.mark.filterwarnings("error::onnxtrain.ExportWarning")
@pytest.mark.parametrize("op", QUANTIZERS)
def test_adapters_stay_beside_quantized_weights(on_a_grid, op):
    model, path = on_a_grid
    quantized = QUANTIZERS[op](onnx.load(path))
    theirs = peft_model(model, ["0", "2"])
    theirs.save_pretrained("start")
    settings = {"loss": "mse", "lora": LoRA(3, 5, targets=["0", "2"])}
    trainer = onnxtrain.Trainer(quantized, **settings)
    trainer.load_adapter("start")
    x, y = torch.randn(4, 5, 32), torch.randn(4, 5, 8)
    nn.functional.mse_loss(theirs(x), y).backward()
    gradients = trainer.gradients(x, y)
    assert len(gradients) == 4
    for name, gradient in gradients.items():
        expected = theirs.base_model.model.get_parameter(name.replace(".w", ".default.w")).grad
        share = 0.04 if op == "MatMulInteger" else 1e-5  # It rounds its input too.
        assert np.linalg.norm(gradient - expected.numpy()) < share * expected.norm(), name

    trainer.train_step(x, y)
    trainer.export("trained.onnx")
    nodes, initializers = outline("trained.onnx")
    assert [node[0] for node in nodes].count(op) == 2
    assert ("2.lora_B.weight", onnx.TensorProto.FLOAT) in initializers
    loss = np.mean((run_in_onnxruntime("trained.onnx", x, optimize=False) - y.numpy()) ** 2)
    assert trainer.eval_step(x, y) == pytest.approx(loss, 1e-5)

    trainer.save("run.ckpt")
    onnxtrain.Trainer(quantized, **settings).load("run.ckpt")
    codes = max(quantized.graph.initializer, key=lambda tensor: np.prod(tensor.dims))
    codes.raw_data = codes.raw_data[::-1]
    with pytest.raises(onnxtrain.Error, match=f"'{codes.name}', which has other values"):
        onnxtrain.Trainer(quantized, **settings).load("run.ckpt")


def test_adapters_start_as_pefts_do_and_follow_the_seed():
    model = parse("net (float[n, 400] x) => (float[n, 3] y) { y = MatMul(x, w) }", w=normal(400, 3))
    first, again, other = (
        onnxtrain.Trainer(model, seed=seed, lora=LoRA(targets="w")).parameters()
        for seed in (1, 1, 2)
    )
    a = first["w.lora_A.weight"]
    expected = nn.Linear(400, 8).weight.detach().numpy()
    assert a.shape == expected.shape
    quantiles = np.linspace(0, 1, 11)
    np.testing.assert_allclose(np.quantile(a, quantiles), np.quantile(expected, quantiles), 0, 6e-3)
    assert np.array_equal(first["w.lora_B.weight"], np.zeros((3, 8)))
    assert np.array_equal(a, again["w.lora_A.weight"])
    assert not np.array_equal(a, other["w.lora_A.weight"])


LAYERS = {
    "Gemm": "y = Gemm<alpha = 0.5>(x, w)",
    "transposed": "t = Transpose(x)  v = Transpose(w)  y = Gemm<transA = 1, transB = 1>(t, v)",
    "branches": """y = If(c) <
        then_branch = one () => (float[n, 3] a) { a = MatMul(x, w) },
        else_branch = other () => (float[n, 3] a) { b = Neg(x)  a = MatMul(b, w) }>""",
}


@pytest.mark.parametrize(
    ("layer", "dtype"), [*((name, "float32") for name in LAYERS), ("Gemm", "float16")]
)
def test_the_merged_export_is_the_users_graph(layer, dtype):
    graph = f"net (float[n, 4] x) => (float[n, 3] y) <bool c = {{0}}> {{ {LAYERS[layer]} }}"
    graph = graph.replace("float[", "float16[" if dtype == "float16" else "float[")
    onnx.save(parse(graph, w=normal(4, 3).astype(dtype)), "layer.onnx")
    x, y = normal(20, 4).astype(dtype), normal(20, 3).astype(dtype)
    trainer = onnxtrain.Trainer("layer.onnx", "mse", AdamW(0.05), lora=LoRA(2, 4, targets="w"))
    losses = [trainer.train_step(x, y) for _ in range(20)]
    assert losses[-1] < losses[0] * 0.8
    for merge in (False, True):
        trainer.export("trained.onnx", merge_adapters=merge)
        onnx.checker.check_model("trained.onnx", full_check=True)
        loss = np.mean((run_in_onnxruntime("trained.onnx", x) - y).astype(float) ** 2)
        assert loss == pytest.approx(trainer.eval_step(x, y), 1e-5 if dtype == "float32" else 2e-3)
    assert outline("trained.onnx") == outline("layer.onnx")


@pytest.mark.parametrize("opset", [11, 17])
def test_dropout_is_on_the_adapters_input_and_only_in_training(opset):
    graph = "net (float[n, 1] x) => (float[n, 1] y) { y = MatMul(x, w) }"
    model = parse(graph, opset, w=np.ones((1, 1), np.float32))
    trainer = onnxtrain.Trainer(model, "mse", lora=LoRA(1, 1, 0.25, "w"))
    trainer.save_adapter("adapter")
    ones = {f"base_model.model.w.lora_{m}.weight": np.ones((1, 1), np.float32) for m in "AB"}
    safetensors.numpy.save_file(ones, "adapter/adapter_model.safetensors")
    trainer.load_adapter("adapter")
    x = np.ones((20000, 1), np.float32)
    assert trainer.eval_step(x, 2 * x) == 0
    trainer.export("kept.onnx", merge_adapters=False)
    assert np.array_equal(run_in_onnxruntime("kept.onnx", x), 2 * x)
    assert trainer.train_step(x, 2 * x) == pytest.approx(0.25 / 0.75, 0.03)  # The mask's variance.


def test_without_targets_all_layers_but_the_last_adapt():
    trainer = onnxtrain.Trainer("model.onnx", lora=LoRA())
    before = trainer.statistics()
    assert sorted(trainer.gradients(*examples(8))) == ["w1.lora_A.weight", "w1.lora_B.weight"]
    trainer.train_step(*examples(8))
    np.testing.assert_equal(trainer.statistics(), before)


def test_bad_targets_and_settings_are_named(decoder):
    for lora, message in {
        LoRA(targets="q_proj"): r"'q_proj' .* matches no linear layer.* They are 'lm\.",
        LoRA(targets=("*lm_head", "*norm*")): r"'\*norm\*' .* matches no linear layer",
        LoRA(targets="*"): r"\(Gather\) cannot take an adapter",
        LoRA(rank=0): "rank is 0",
        LoRA(alpha=float("nan")): "alpha is nan",
        LoRA(dropout=1): "dropout is 1",
    }.items():
        with pytest.raises(onnxtrain.Error, match=message):
            onnxtrain.Trainer(decoder[1], lora=lora)


def test_an_adapter_that_does_not_fit_changes_nothing(decoder):
    model, path, targets = decoder
    targets = targets[:2]
    trainer = onnxtrain.Trainer(path, "causal_lm", lora=lora_for(targets))
    before = state_of(trainer)
    for message, (saved, settings) in {
        "has no '.*lora_A.weight'": (targets[:1], {}),
        "which this trainer does not": ([*targets, "lm_head"], {}),
        "uses use_dora": (targets, {"use_dora": True}),
        "alpha 8.66": (targets, {"use_rslora": True}),
        "own copy of 'lm.lm_head'": (targets, {"modules_to_save": ["lm_head"]}),
    }.items():
        peft_model(model, saved, **settings).save_pretrained("bad")
        with pytest.raises(onnxtrain.Error, match=f"the adapter 'bad': .*{message}"):
            trainer.load_adapter("bad")
    Path("bad/adapter_config.json").write_text("[1")
    with pytest.raises(onnxtrain.Error, match=r"adapter_config\.json is damaged"):
        trainer.load_adapter("bad")
    assert state_of(trainer) == before
    with pytest.raises(onnxtrain.Error, match=r"does not begin with 'net\.'"):
        trainer.save_adapter("unwritten", root="net")
    assert not Path("unwritten").exists()


@pytest.mark.parametrize(
    "settings", [{"lora": LoRA(dropout=0.1)}, {"frozen": "w1", "save_frozen": False}]
)
def test_a_checkpoint_without_frozen_weights_resumes_on_the_same_ones_only(settings):
    first, second = (onnxtrain.Trainer("model.onnx", **settings) for _ in range(2))
    first.fit("train.npz", progress=False)
    first.save("run.ckpt")
    assert "w1" not in safetensors.numpy.load_file("run.ckpt")
    second.load("run.ckpt")
    for trainer in (first, second):
        trainer.fit("train.npz", progress=False)
    assert state_of(first) == state_of(second)

    model = onnx.load("model.onnx")
    weight = next(tensor for tensor in model.graph.initializer if tensor.name == "w1")
    weight.raw_data = bytes([weight.raw_data[0] ^ 1]) + weight.raw_data[1:]
    other = onnxtrain.Trainer(model, **settings)
    before = state_of(other)
    with pytest.raises(onnxtrain.Error, match="frozen 'w1', which has other values"):
        other.load("run.ckpt")
    assert state_of(other) == before


def test_a_checkpoint_notices_another_alpha_and_can_hold_everything():
    onnxtrain.Trainer("model.onnx", lora=LoRA()).save("run.ckpt")
    with pytest.raises(onnxtrain.Error, match="alpha_over_rank"):
        onnxtrain.Trainer("model.onnx", lora=LoRA(alpha=8)).load("run.ckpt")
    onnxtrain.Trainer("model.onnx", lora=LoRA(), save_frozen=True).save("run.ckpt")
    assert "w1" in safetensors.numpy.load_file("run.ckpt")


def test_python_c_and_the_command_give_the_same_files():
    lora = LoRA(2, 3, 0.1, ["w1", "w2"])
    onnxtrain.Trainer("model.onnx", lora=lora, seed=5).save_adapter("start")
    trainer = onnxtrain.Trainer("model.onnx", lora=lora)
    trainer.load_adapter("start")
    trainer.fit("train.npz", progress=False)
    trainer.save_adapter("python")
    trainer.export("python/model.onnx", merge_adapters=False)

    fit = "onnxtrain fit model.onnx train.npz -q -o command/model.onnx"
    flags = "--lora-rank 2 --lora-alpha 3 --lora-dropout 0.1 --lora-targets w1 --lora-targets w2"
    Path("command").mkdir()
    files = "--load-adapter start --save-adapter command --no-merge"
    subprocess.run(f"{fit} {flags} {files}".split(), check=True)

    c = Library()
    options = c.options(lora_rank=2, lora_alpha=3, lora_dropout=0.1, lora_targets=["w1", "w2"])
    handle = c.get("trainer_create", "model.onnx", options)
    c.call("trainer_load_adapter", handle, "start")
    c.call("trainer_fit", handle, c.get("arrays_load", "train.npz"), None, c.options(quiet=1), None)
    c.call("trainer_save_adapter", handle, "c", None)
    c.call("trainer_export_unmerged", handle, "c/model.onnx")

    for name in ("model.onnx", "adapter_config.json", "adapter_model.safetensors"):
        assert len({Path(front, name).read_bytes() for front in ("python", "command", "c")}) == 1
    with pytest.raises(onnxtrain.Error, match="has an adapter already"):
        onnxtrain.Trainer("c/model.onnx", lora=lora)
    early = f"{fit} {flags} --save-adapter model.onnx/adapter --checkpoint run.ckpt"
    assert "cannot write" in subprocess.run(early.split(), capture_output=True, text=True).stderr
    assert not Path("run.ckpt").exists()
