"""What trains by default, what is repaired on the way, and how each decision is overruled."""

import subprocess

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

import models
import onnxtrain
from architectures import Net
from support import (
    assert_gradients_match,
    classifier,
    examples,
    normal,
    parse,
    run_in_onnxruntime,
    torch_gradients,
)

ROWS = {"x": {0: "batch"}}
EXPORTERS = ["legacy", "dynamo"]


@pytest.fixture
def export(tmp_path):
    """Exports with the exporter's default settings, but in the module's own mode."""
    torch.manual_seed(0)

    def write(module, x, exporter, **options):
        folding = {"do_constant_folding": not module.training} if exporter == "legacy" else {}
        return models.export(module, [x], tmp_path / "m.onnx", ROWS, exporter, **folding, **options)

    return write


def inspect(path, *flags):
    command = ["onnxtrain", "inspect", path, *flags]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def check_against_module(path, module, batch, loss="mse", **options):
    trainer = onnxtrain.Trainer(path, loss, **options)
    gradients = trainer.in_module_terms(trainer.gradients(*batch))
    assert_gradients_match(gradients, module, {"mse": mse_loss}.get(loss, cross_entropy), batch)
    return trainer


def with_tables():
    frequencies = 1 / 100 ** (torch.arange(4) / 4)
    angles = torch.arange(8)[:, None] * frequencies.repeat(2)

    def forward(m, x):
        y = m.fc((x - m.mean) / m.deviation)
        y = y * m.cosines + y.flip(-1) * m.sines + (y[..., :4] * m.frequencies).sin().sum()
        return (y + m.hidden).softmax(-1) @ m.causal * m.kept * m.gain + m.gate * y

    return Net(
        forward,
        fc=nn.Linear(8, 8),
        gain=nn.Parameter(torch.tensor(1.5)),
        gate=nn.Parameter(torch.rand(8)),
        mean=torch.rand(8),
        deviation=torch.rand(8) + 1,
        cosines=angles.cos(),
        sines=angles.sin(),
        frequencies=frequencies,
        hidden=torch.full((8, 8), -1e4).triu(1),
        causal=torch.ones(8, 8).tril(),
        kept=(torch.rand(8, 8) < 0.7).float(),
    )


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_masks_and_tables_stay_and_real_scalars_train(export, exporter):
    module, batch = with_tables().eval(), (torch.randn(3, 8, 8), torch.randn(3, 8, 8))
    path = export(module, batch[0], exporter)
    check_against_module(path, module, batch)
    assert "sines or cosines" in inspect(path, "--loss", "mse")
    overruled = onnxtrain.Trainer(path, "mse", trainable=["*", "sines"])
    assert set(overruled.parameters()) >= {"sines", "gain"}
    assert np.any(overruled.gradients(*batch)["sines"] != 0)


def test_the_placeholders_of_a_group_norm_stay():
    graph = """net (float[n, 4, 3] x) => (float[n, 4, 3] y)
    <int64[3] grouped = {0, 2, -1}, int64[3] whole = {0, 4, 3}> {
        a = Reshape(x, grouped)
        b = InstanceNormalization(a, ones, zeros)
        c = Reshape(b, whole)
        d = Mul(c, scale)
        y = Add(d, shift)
    }"""
    ones, zeros = np.ones((4, 1), np.float32), np.zeros((4, 1), np.float32)
    model = parse(graph, ones=ones[:2, 0], zeros=zeros[:2, 0], scale=ones, shift=zeros)
    assert sorted(onnxtrain.Trainer(model, "mse").parameters()) == ["scale", "shift"]


def test_weights_in_constant_nodes_train_and_export(tmp_path):
    model = parse("""net (float[n, 2] x) => (float[n, 2] y) {
        w = Constant<value = float[2, 2] {1, 2, 3, 4}>()
        half = Constant<value = float {0.5}>()
        a = MatMul(x, w)
        y = Mul(a, half)
    }""")
    trainer = onnxtrain.Trainer(model, "mse")
    x = normal(3, 2)
    trainer.train_step(x, x)
    trainer.export(tmp_path / "m.onnx")
    (w,) = trainer.parameters().values()
    np.testing.assert_allclose(run_in_onnxruntime(tmp_path / "m.onnx", x), x @ w / 2, rtol=1e-5)
    with pytest.raises(onnxtrain.Error, match=r"nothing .* would train"):
        onnxtrain.Trainer(model, "mse", as_written="constant_nodes")


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_a_repeated_layer_is_one_parameter_and_its_clone_another(export, exporter):
    def forward(m, x):
        return m.clone(m.cell(m.plain(m.cell(m.plain(x)).tanh())).tanh())

    module = Net(
        forward, cell=nn.Linear(6, 6), plain=nn.Linear(6, 6, bias=False), clone=nn.Linear(6, 6)
    )
    module.clone.load_state_dict(module.cell.state_dict())
    batch = torch.randn(3, 2, 6), torch.randn(3, 2, 6)
    trainer = check_against_module(export(module.eval(), batch[0], exporter), module, batch)
    assert len(trainer.parameters()) == 5


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.filterwarnings("ignore::onnxtrain.ExportWarning")  # Of what as_written leaves.
def test_a_tie_across_a_transposed_copy_holds_in_the_export(export, exporter, tmp_path):
    module = nn.Sequential(nn.Embedding(11, 6), nn.Tanh(), nn.Linear(6, 11, bias=False)).eval()
    module[2].weight = module[0].weight
    batch = torch.randint(0, 11, (3, 4)), torch.randn(3, 4, 11)
    path = export(module, batch[0], exporter)
    trainer = onnxtrain.Trainer(path, "mse")
    trainer.train_step(*batch)
    trainer.export(tmp_path / "out.onnx")
    (trained,) = trainer.parameters().values()
    tensors = map(onnx.numpy_helper.to_array, onnx.load(tmp_path / "out.onnx").graph.initializer)
    exported = {tensor.shape: tensor for tensor in tensors}
    assert np.array_equal(exported[11, 6], trained)
    assert np.array_equal(exported[6, 11], trained.T)
    assert "[as_written: ties]" in inspect(path, "--loss", "mse")
    assert len(onnxtrain.Trainer(path, "mse", as_written="ties").parameters()) == 2
    assert "tied to" not in inspect(path, "--loss", "mse", "--as-written", "ties,split")


def test_tensors_that_a_simplifier_merged_are_split(export):
    module = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.LayerNorm(4))
    batch = torch.randn(5, 4), torch.randn(5, 4)
    fresh = {name: value.clone() for name, value in module.state_dict().items()}
    model = onnx.load(export(module, batch[0], "legacy"))
    merged = {"3.weight": "1.weight", "1.running_var": "1.weight", "3.bias": "1.bias"}
    for node in model.graph.node:
        node.input[:] = [merged.get(name, name) for name in node.input]
    kept = [tensor for tensor in model.graph.initializer if tensor.name not in merged]
    model.graph.ClearField("initializer")
    model.graph.initializer.extend(kept)
    module.load_state_dict(fresh)
    assert len(check_against_module(model, module, batch).statistics()) == 2


@pytest.mark.parametrize("stripped", ["folded_from", "pkg."])
def test_a_dynamo_export_with_less_metadata(export, stripped):
    def forward(m, x):
        return m.second(m.first(m.fc(x)).tanh() * 1.7)

    module = Net(forward, fc=nn.Linear(40, 40), first=nn.LayerNorm(40), second=nn.LayerNorm(40))
    batch = torch.randn(3, 2, 40), torch.randn(3, 2, 40)
    model = onnx.load(export(module.eval(), batch[0], "dynamo"))
    for part in [model.graph, *model.graph.node, *model.graph.value_info]:
        for entry in [entry for entry in part.metadata_props if stripped in entry.key]:
            part.metadata_props.remove(entry)
    ours = onnxtrain.Trainer(model, "mse").gradients(*batch)
    _, exact = torch_gradients(module, mse_loss, batch, torch.float64)
    norms = [sorted(map(np.linalg.norm, gradients.values())) for gradients in (ours, exact)]
    np.testing.assert_allclose(*norms, rtol=1e-4)


def test_a_zero_bias_is_shared_only_by_nodes_that_share_their_weight():
    graph = """net (float[n, 3] x) => (float[n, 3] y) {
        a = Gemm(x, cell, zeros)
        b = Gemm(a, cell, zeros)
        y = Gemm(b, head, zeros)
    }"""
    model = parse(graph, cell=normal(3, 3), head=normal(3, 3, seed=1), zeros=np.zeros(3, "f"))
    assert list(onnxtrain.Trainer(model).parameters()) == [
        "cell",
        "head",
        "zeros",
        "zeros@head.bias",
    ]


def test_a_deleted_bias_returns_and_a_deleted_scalar_is_reported(export):
    module = Net(lambda m, x: m.fc(x) + m.shift, fc=nn.Linear(4, 3))
    module.shift = nn.Parameter(torch.tensor(0.0))
    nn.init.zeros_(module.fc.bias)
    path = export(module.eval(), torch.randn(2, 4), "dynamo")
    with pytest.warns(onnxtrain.ExportWarning, match=r"'shift'.*optimize=False"):
        assert sorted(onnxtrain.Trainer(path).parameters()) == ["fc.bias", "fc.weight"]
    with pytest.warns(onnxtrain.ExportWarning, match="'fc.bias'"):
        assert list(onnxtrain.Trainer(path, as_written="biases").parameters()) == ["fc.weight"]


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_a_lookup_that_the_exporter_folded_is_reported(export, exporter):
    module = Net(
        lambda m, x: x + m.table(m.ids), table=nn.Embedding(5, 4), ids=torch.tensor([1, 1])
    )
    with pytest.warns(onnxtrain.ExportWarning, match=r"ahead of time.*torch.onnx.export"):
        onnxtrain.Trainer(export(module.eval(), torch.randn(3, 2, 4), exporter), "mse")


def drop_rows(m, x):
    """Stochastic depth, as torchvision writes it."""
    y = m.fc(x)
    return y * y.new_empty(y.shape[0], 1).bernoulli_(0.75).div_(0.75)


def drop_rows_by_floor(m, x):
    y = m.fc(x)
    return y.div(0.75) * (0.75 + torch.rand_like(y[:, :1])).floor()


@pytest.mark.parametrize(
    ("forward", "exporter"),
    [(drop_rows, "legacy"), (drop_rows, "dynamo"), (drop_rows_by_floor, "legacy")],
)
def test_stochastic_depth_follows_the_mode(export, tmp_path, forward, exporter):
    module, x = Net(forward, fc=nn.Linear(4, 3)), torch.ones(4000, 4)
    path = export(module, x, exporter)
    y = module.fc(x).detach()
    trainer = onnxtrain.Trainer(path, "mse", onnxtrain.optim.SGD(lr=0))
    assert trainer.eval_step(x, y) < 1e-12
    # A row is off by all of itself with probability 1/4, and otherwise by a third.
    assert trainer.train_step(x, y) == pytest.approx(y.square().mean().item() / 3, rel=0.1)
    trainer.export(tmp_path / "out.onnx")
    onnx.checker.check_model(tmp_path / "out.onnx", full_check=True)
    np.testing.assert_allclose(run_in_onnxruntime(tmp_path / "out.onnx", x), y, rtol=1e-5)
    with pytest.warns(onnxtrain.ExportWarning, match=r"random numbers .* in evaluation"):
        assert onnxtrain.Trainer(path, "mse", as_written="stochastic_depth").eval_step(x, y) > 1e-3


@pytest.mark.filterwarnings("ignore::onnxtrain.ExportWarning")  # Of what as_written leaves.
def test_merged_dropouts_get_their_own_masks(export):
    def forward(m, x):
        return m.q(m.q_dropout(x)) - m.v(m.v_dropout(x))

    dropouts = {"q_dropout": nn.Dropout(0.5), "v_dropout": nn.Dropout(0.5)}
    module, x = Net(forward, q=nn.Linear(4, 3), v=nn.Linear(4, 3), **dropouts), torch.ones(50, 4)
    module.v.load_state_dict(module.q.state_dict())
    model, zeros = onnx.load(export(module, x, "dynamo")), torch.zeros(50, 3)
    # Some releases of the exporter's optimizer do this.
    first, second = (node for node in model.graph.node if node.op_type == "Dropout")
    for node in model.graph.node:
        node.input[:] = [first.output[0] if n == second.output[0] else n for n in node.input]
    model.graph.node.remove(second)
    assert onnxtrain.Trainer(model, "mse").train_step(x, zeros) > 0.01
    assert onnxtrain.Trainer(model, "mse", as_written="split").train_step(x, zeros) == 0


def test_deleted_attention_dropout_is_reported(export):
    def forward(m, x):
        return nn.functional.scaled_dot_product_attention(m.fc(x), x, x, dropout_p=0.1)

    path = export(Net(forward, fc=nn.Linear(4, 4)), torch.randn(2, 2, 3, 4), "dynamo")
    with pytest.warns(onnxtrain.ExportWarning, match=r"dropout on the attention.*optimize=False"):
        onnxtrain.Trainer(path, "mse")


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_gradients_stop_where_the_module_stops_them(export, exporter):
    def forward(m, x):
        y = m.table(x)
        return m.fc(y.tanh().detach()) + y

    module = Net(forward, table=nn.Embedding(5, 4, padding_idx=2), fc=nn.Linear(4, 4)).eval()
    nn.init.normal_(module.table.weight)
    batch = torch.arange(10) % 5, torch.randn(10, 4)
    path = export(module, batch[0], exporter)
    # The legacy exporter leaves no trace of either, once the padding row is not zero.
    told = {"padding_idx": {"table.*": 2}, "stop_gradient": "/Tanh_output_0"}
    check_against_module(path, module, batch, **(told if exporter == "legacy" else {}))
    assert "row 3 of 'table.weight'" in inspect(path, "--loss=mse", "--padding-idx", "table.*=-2")
    plain = onnxtrain.Trainer(path, "mse", as_written=["detach", "padding_idx"])
    assert np.all(plain.gradients(*batch)["table.weight"][2] != 0)


def test_a_fully_masked_row_gives_zero_gradient():
    graph = """net (float[n, 3] x, float[n, 3] mask) => (float[n, 3] y) {
        a = MatMul(x, w)
        b = Add(a, mask)
        y = Softmax(b)
    }"""
    model, x, target = parse(graph, w=normal(3, 3)), normal(2, 3), normal(2, 3, seed=1)
    mask = np.array([[0, 0, -np.inf], [-np.inf] * 3], np.float32)
    trainer = onnxtrain.Trainer(model, "mse")
    alone = trainer.gradients(x[:1], mask[:1], target[:1])["w"]
    np.testing.assert_allclose(trainer.gradients(x, mask, target)["w"], alone / 2, rtol=1e-6)
    with pytest.raises(onnxtrain.Error, match="NaN"):
        onnxtrain.Trainer(model, "mse", as_written="masked_rows").gradients(x, mask, target)


def test_chosen_layers_stay_in_evaluation_mode():
    batch = examples(16)
    trainer = onnxtrain.Trainer(classifier(), eval_layers=["b", "d"])
    assert trainer.eval_step(*batch) == pytest.approx(trainer.train_step(*batch), rel=1e-6)
    assert np.all(trainer.statistics()["mean"] == 0)
    assert np.all(trainer.parameters()["scale"] != 1)
    as_written = onnxtrain.Trainer(classifier(), as_written="modes")
    assert as_written.eval_step(*batch) == pytest.approx(as_written.train_step(*batch), rel=1e-6)


@pytest.mark.parametrize(("unbiased", "lost_degrees"), [(None, 0), (True, 1)])
def test_the_rule_for_the_running_variance(unbiased, lost_degrees):
    x, labels = examples(6)
    trainer = onnxtrain.Trainer(classifier(), unbiased_variance=unbiased)
    expected = 0.9 + 0.1 * (x @ trainer.parameters()["w1"]).var(0, ddof=lost_degrees)
    trainer.train_step(x, labels)
    np.testing.assert_allclose(trainer.statistics()["var"], expected, rtol=1e-5)


def test_the_loss_can_read_the_probabilities_themselves():
    model = parse(
        "net (float[n, 3] x) => (float[n, 3] y) { z = Add(x, p) y = Softmax(z) }", p=normal(3)
    )
    x, labels = normal(4, 3), np.array([0, 1, 2, 0])
    twice = cross_entropy(torch.tensor(x + normal(3)).softmax(1), torch.tensor(labels)).item()
    assert onnxtrain.Trainer(model, as_written="logits").eval_step(x, labels) == pytest.approx(
        twice
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"as_written": "tie"}, "'tie' in as_written is not a repair. Choose from split, ties"),
        ({"padding_idx": {"w1": 0}}, "'w1' in padding_idx matches no embedding"),
        ({"stop_gradient": "e"}, "no node .* reads 'e'"),
        ({"eval_layers": "c"}, "'c' in eval_layers matches no Dropout or BatchNormalization"),
        ({"loss": "causal_lm"}, "causal_lm needs an input of token ids"),
    ],
)
def test_an_override_that_fits_nothing_is_refused(options, message):
    with pytest.raises(onnxtrain.Error, match=message):
        onnxtrain.Trainer(classifier(), **options)
