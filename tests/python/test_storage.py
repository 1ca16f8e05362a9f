"""Files in 16 bits, with external data, and over 2 GB."""

import shutil

import ml_dtypes
import numpy as np
import onnx
import pytest

import onnxtrain
from support import examples, normal, parse, run_in_onnxruntime

HALVES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}


def two_layers(name="float", dtype=np.float32, rounded_to=np.float32):
    graph = f"""net ({name}[n, 4] x) => ({name}[n, 3] y) {{
        a = Gemm(x, w1, b1)
        b = Tanh(a)
        y = MatMul(b, w2)
    }}"""
    weights = {"w1": normal(4, 300), "b1": normal(300), "w2": normal(300, 3) / 10}
    return parse(graph, **{key: w.astype(rounded_to).astype(dtype) for key, w in weights.items()})


def initializers_of(path):
    return {t.name: onnx.numpy_helper.to_array(t) for t in onnx.load(path).graph.initializer}


@pytest.mark.parametrize("name", HALVES)
def test_sixteen_bits_train_in_float32_and_export_in_their_own_type(tmp_path, name):
    dtype, (x, labels) = HALVES[name], examples(16)
    optimizer = onnxtrain.optim.AdamW(lr=1e-5)  # Steps that 16 bits would round away.
    half = onnxtrain.Trainer(two_layers(name, dtype), optimizer=optimizer)
    single = onnxtrain.Trainer(two_layers(rounded_to=dtype), optimizer=optimizer)
    x = x.astype(np.float16)
    for _ in range(200):
        assert half.train_step(x, labels) == single.train_step(x, labels)
    half.save(tmp_path / "run.safetensors")
    resumed = onnxtrain.Trainer(two_layers(name, dtype), optimizer=optimizer)
    resumed.load(tmp_path / "run.safetensors")
    resumed.export(tmp_path / "m.onnx")
    onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
    for key, tensor in initializers_of(tmp_path / "m.onnx").items():
        assert tensor.dtype == dtype
        assert np.array_equal(tensor, single.parameters()[key].astype(dtype))


def test_a_weight_that_outgrew_float16_is_not_exported(tmp_path):
    trainer = onnxtrain.Trainer(two_layers("float16", np.float16), "mse", onnxtrain.optim.SGD(1e6))
    trainer.train_step(normal(8, 4), normal(8, 3))
    with pytest.raises(onnxtrain.Error, match=r"has grown to .* float16 cannot hold"):
        trainer.export(tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("one_file", [True, False])
@pytest.mark.parametrize("loss", ["cross_entropy", "mse", "l1", "bce_with_logits"])
def test_external_data_with_each_loss(tmp_path, loss, one_file):
    path, (x, labels) = tmp_path / "m.onnx", examples(8)
    onnx.save(two_layers(), path, save_as_external_data=True, all_tensors_to_one_file=one_file)
    target = np.eye(3)[labels]
    external, inline = onnxtrain.Trainer(path, loss), onnxtrain.Trainer(two_layers(), loss)
    for _ in range(2):
        assert external.train_step(x, target) == inline.train_step(x, target)
    external.export(path)
    assert onnxtrain.Trainer(path, loss).eval_step(x, target) == inline.eval_step(x, target)


def write_large_chain(folder, layers, width):
    """Each layer passes on its first 16 numbers. The data file is sparse, for speed."""
    nodes = " ".join(f"h{i + 1} = MatMul(h{i}, w{i})" for i in range(layers))
    graph = (
        f"net (float[n, {width}] h0) => (float[n, 3] y) {{ {nodes} y = MatMul(h{layers}, head) }}"
    )
    model, size = parse(graph, head=normal(width, 3)), 4 * width * width
    with open(folder / "weights", "wb") as file:
        file.truncate(layers * size)
        for i in range(layers):
            file.seek(i * size)
            file.write(np.eye(16, width, dtype=np.float32).tobytes())
            tensor = model.graph.initializer.add(name=f"w{i}", dims=[width, width], data_type=1)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            for key, value in {"location": "weights", "offset": i * size, "length": size}.items():
                tensor.external_data.add(key=key, value=str(value))
    onnx.save(model, folder / "m.onnx")
    return folder / "m.onnx"


@pytest.fixture
def large_folder(tmp_path):
    if shutil.disk_usage(tmp_path).free < 8 << 30:
        pytest.skip("it needs 8 GB of disk")
    yield tmp_path
    shutil.rmtree(tmp_path)


def test_a_model_over_two_gigabytes(large_folder):
    path = write_large_chain(large_folder, layers=33, width=4096)
    x, target = normal(2, 4096), normal(2, 3)
    options = {"loss": "mse", "optimizer": onnxtrain.optim.SGD(), "trainable": ["w32", "head"]}
    trainer = onnxtrain.Trainer(path, **options)
    first = trainer.train_step(x / 10, target)
    trained = trainer.eval_step(x / 10, target)
    assert trained < first
    trainer.save(large_folder / "run.safetensors")
    del trainer

    trainer = onnxtrain.Trainer(path, **options)
    trainer.load(large_folder / "run.safetensors")
    (large_folder / "run.safetensors").unlink()
    trainer.export(large_folder / "out.onnx")
    del trainer
    assert (large_folder / "out.onnx.data").stat().st_size > 2 << 30
    error = run_in_onnxruntime(large_folder / "out.onnx", x / 10) - target
    assert np.mean(error**2) == pytest.approx(trained, rel=1e-4)
