"""The options of a step reach it from Python, C and the command line."""

import re

import pytest

import onnxtrain
from onnxtrain._step_options import step_options
from test_c_api import CError, Library
from test_command import command, same_files

pytestmark = pytest.mark.usefixtures("project")


@pytest.mark.parametrize(
    ("size", "count"),
    [
        ("600MB", 600_000_000),
        ("1.5 GiB", 3 * 2**29),
        ("64kib", 65536),
        ("0.1 GB", 100_000_000),
        ("4096", 4096),
        (4096, 4096),
        (6e8, 600_000_000),
    ],
)
def test_a_memory_limit_is_text_or_a_number(size, count):
    assert step_options(memory_limit=size).memory_limit == count


@pytest.mark.parametrize(
    "size", ["", "MB", "600M", "600 MB ", "1,5GB", "1.5", "-1GB", "nan", "inf", "1e30GB", 0, -5]
)
def test_any_other_memory_limit_is_refused_on_every_front(size):
    message = f"'{size}' is no amount of memory"
    with pytest.raises(onnxtrain.Error, match=re.escape(message)):
        onnxtrain.Trainer("model.onnx", memory_limit=size)
    c = Library()
    with pytest.raises(CError, match=re.escape(message)):
        c.get("trainer_create", "model.onnx", c.options(memory_limit=size))
    if re.fullmatch(r"\S+", str(size)):
        assert message in command(f"inspect model.onnx --memory-limit={size}", expected_status=1)


def test_the_three_fronts_give_the_same_file():
    command(
        "fit model.onnx train.npz -o a.onnx --precision BF16 --keep-float32 Gemm,Relu "
        "--keep-16-bit Relu --tanh-gelu --memory-limit 1.5GiB --recompute dropout --no-skip-padding"
    )
    options = {
        "precision": "bf16",
        "keep_float32": ["Gemm", "Relu"],
        "keep_16_bit": "Relu",
        "tanh_gelu": 1,
        "memory_limit": "1.5GiB",
        "recompute": "dropout",
        "skip_padding": 0,
    }
    trainer = onnxtrain.Trainer("model.onnx", **options)
    trainer.fit("train.npz")
    trainer.export("b.onnx")
    c = Library()
    trainer = c.get("trainer_create", "model.onnx", c.options(**options))
    c.call("trainer_fit", trainer, c.get("arrays_load", "train.npz"), None, None, None)
    c.call("trainer_export", trainer, "c.onnx")
    assert same_files("a.onnx", "b.onnx", "c.onnx")
