"""Loss scaling, against PyTorch's GradScaler and against runs that need none."""

import ctypes
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import onnxtrain
from onnxtrain import api, artifacts
from onnxtrain.amp import DynamicLossScaler, LossScaler
from onnxtrain.optim import SGD, AdamW
from support import classifier, examples, normal, parse, state_of
from test_c_api import Library
from test_command import command, same_files

pytestmark = pytest.mark.usefixtures("project")

BATCH = examples(16)
GOOD = np.abs(normal(8, 4)) + 0.5
STEEP = GOOD * (np.arange(4) > 0)  # The root's slope at zero overflows at any scale.


def roots():
    """Its loss is finite for both batches, and it has a running statistic."""
    graph = """net (float[n, 4] x) => (float cost) {
        a, new_mean, new_var = BatchNormalization<training_mode = 1>(x, gain, shift, mean, var)
        square = Mul(p, p)  b = Mul(x, square)  c = Sqrt(b)  d = Mul(a, c)  e = Add(c, d)
        cost = ReduceMean<keepdims = 0>(e)
    }"""
    ones = np.ones(4, np.float32)
    return parse(graph, p=ones * 2, gain=ones, shift=ones / 2, mean=ones * 0, var=ones * 3)


def everything(trainer):
    """The state, and the bytes of the tensors in a checkpoint, which has the moments."""
    trainer.save("now.ckpt")
    saved = Path("now.ckpt").read_bytes()
    return state_of(trainer), saved[8 + int.from_bytes(saved[:8], "little") :]


def test_fp16_has_orts_dynamic_scaler_by_default():
    scaler = onnxtrain.Trainer(classifier(), precision="fp16").loss_scaler
    assert (scaler.automatic_update, scaler.loss_scale, scaler.up_scale_window) == (
        True,
        2**16,
        2000,
    )
    assert (scaler.min_loss_scale, scaler.max_loss_scale) == (1, 2**24)
    assert onnxtrain.Trainer(classifier(), precision="bf16").loss_scaler is None


def test_scales_and_weights_follow_pytorchs_scaler():
    factors = {"growth_factor": 3.0, "backoff_factor": 0.25}
    ours = DynamicLossScaler(loss_scale=1000, up_scale_window=3, **factors)
    theirs = torch.amp.GradScaler("cpu", init_scale=1000, growth_interval=3, **factors)
    graph = """net (float[n, 4] x) => (float y) {
        a = Mul(x, p)  b = Sqrt(a)  y = ReduceSum<keepdims = 0>(b)
    }"""
    model = parse(graph, p=np.full(4, 2, np.float32))
    trainer = onnxtrain.Trainer(model, "y", AdamW(0.05, eps=0.1), loss_scaler=ours)
    p = torch.full((4,), 2.0, requires_grad=True)
    optimizer = torch.optim.AdamW([p], 0.05, eps=0.1)
    for outcome in "....x..xx......x...":
        x = STEEP if outcome == "x" else GOOD
        trainer.train_step(x)
        optimizer.zero_grad()
        theirs.scale((torch.from_numpy(x) * p).sqrt().sum()).backward()
        theirs.step(optimizer)
        theirs.update()
        assert (ours.loss_scale, trainer.all_finite) == (theirs.get_scale(), outcome == ".")
    np.testing.assert_allclose(trainer.parameters()["p"], p.detach(), rtol=1e-5)
    assert (trainer.step, ours.skipped_steps, trainer.compilations) == (15, 4, 1)
    ours.reset()
    assert (trainer.loss_scaler.loss_scale, ours.skipped_steps) == (1000, 0)


def test_the_scale_stays_within_its_bounds():
    scaler = DynamicLossScaler(True, 4, 1, 3, 10)
    assert [scaler.update(c == ".") for c in "...xxx."] == [8, 10, 10, 5, 3, 3, 6]


@pytest.mark.parametrize(
    "optimizer", [AdamW(), AdamW(amsgrad=True, maximize=True), SGD(0.1, 0.9, weight_decay=0.1)]
)
def test_a_power_of_two_changes_nothing_in_float32(optimizer):
    plain = onnxtrain.Trainer(classifier(), optimizer=optimizer)
    scaled = onnxtrain.Trainer(classifier(), optimizer=optimizer, loss_scaler=LossScaler(2**20))
    np.testing.assert_equal(scaled.gradients(*BATCH), plain.gradients(*BATCH))
    for _ in range(5):
        assert scaled.train_step(*BATCH) == plain.train_step(*BATCH)
    assert everything(scaled) == everything(plain)


def test_a_skipped_step_leaves_no_trace():
    trainer, clean = (onnxtrain.Trainer(roots(), "cost", precision="fp16") for _ in range(2))
    for _ in range(3):
        assert np.isfinite(trainer.train_step(STEEP))
        assert not trainer.all_finite
        assert everything(trainer) == everything(clean)
        assert trainer.train_step(GOOD) == clean.train_step(GOOD)
    assert (trainer.step, trainer.loss_scaler.loss_scale) == (3, 2**13)


@pytest.mark.parametrize(
    ("make", "skips", "message"),
    [
        (lambda: LossScaler(8, patience=2), 2, "static loss scale of 8, for 3 steps in a row"),
        (lambda: DynamicLossScaler(loss_scale=4), 18, "least loss scale of 1, for 17 steps"),
    ],
)
def test_overflow_that_no_scale_mends_ends_in_an_error(make, skips, message):
    trainer = onnxtrain.Trainer(roots(), "cost", loss_scaler=make())
    with pytest.raises(onnxtrain.Error, match="'p', the gradients overflow"):
        trainer.gradients(STEEP)
    for _ in range(skips):
        trainer.train_step(STEEP)
    with pytest.raises(onnxtrain.Error, match=f"'p', the gradients overflow at the {message}"):
        trainer.train_step(STEEP)
    trainer.train_step(GOOD)
    trainer.train_step(STEEP)
    assert (trainer.step, trainer.loss_scaler.skipped_steps) == (1, skips + 1)


def linear_gradient(slope, **options):
    """A trainer whose backward pass gives `slope` to a matrix product, a batch, and the truth."""
    graph = """net (float[n, 64] x, float[n, 32] slope) => (float cost) {
        a = MatMul(x, w)  b = Mul(a, slope)  cost = ReduceSum<keepdims = 0>(b)
    }"""
    trainer = onnxtrain.Trainer(parse(graph, w=normal(64, 32)), "cost", SGD(1 / slope), **options)
    x, slopes = normal(48, 64), np.sign(normal(48, 32)) * np.float32(slope)
    return trainer, (x, slopes), x.T.astype(float) @ slopes


def assert_within_fp16(actual, expected):
    assert np.linalg.norm(actual - expected) < 2**-10 * np.linalg.norm(expected)


def test_scaling_saves_gradients_that_underflow_in_fp16():
    unscaled, batch, expected = linear_gradient(1e-8, precision="fp16", loss_scaler=LossScaler(1))
    assert not unscaled.gradients(*batch)["w"].any()
    scaled = linear_gradient(1e-8, precision="fp16")[0]
    assert_within_fp16(scaled.gradients(*batch)["w"], expected)
    scaled.train_step(*batch)
    assert_within_fp16(normal(64, 32) - scaled.parameters()["w"], expected / 1e-8)


def test_the_scale_falls_until_gradients_fit_in_fp16():
    trainer, batch, expected = linear_gradient(10, precision="fp16")
    assert_within_fp16(trainer.gradients(*batch)["w"], expected)
    assert trainer.loss_scaler.loss_scale == 2**16
    for _ in range(5):
        trainer.train_step(*batch)
    assert (trainer.step, trainer.loss_scaler.loss_scale) == (1, 4096)  # 10 * 8192 is above 65504.
    assert_within_fp16(normal(64, 32) - trainer.parameters()["w"], expected / 10)


def test_a_resumed_fp16_run_equals_an_unbroken_one():
    def trainer():
        scaler = DynamicLossScaler(loss_scale=2**22, up_scale_window=4)
        return onnxtrain.Trainer(classifier(), precision="fp16", loss_scaler=scaler)

    def scaling(history):
        return [
            (record["loss"], record["skipped_steps"], record["loss_scale"]) for record in history
        ]

    unbroken, first, second = trainer(), trainer(), trainer()
    history = unbroken.fit("train.npz", epochs=6)
    first.fit("train.npz", epochs=2)
    first.save("run.ckpt")
    second.load("run.ckpt")
    assert scaling(second.fit("train.npz", epochs=4)) == scaling(history[2:])
    assert sum(record["skipped_steps"] for record in history[2:]) > 0
    assert everything(second) == everything(unbroken)


def test_a_loss_that_is_not_finite_is_an_error_at_once():
    trainer = onnxtrain.Trainer(roots(), "cost", precision="fp16")
    with pytest.raises(onnxtrain.Error, match="the loss is NaN"):
        trainer.train_step(-GOOD)
    assert (trainer.loss_scaler.loss_scale, trainer.loss_scaler.skipped_steps) == (2**16, 0)


def test_a_caller_can_pass_the_scale():
    trainer = onnxtrain.Trainer(roots(), "cost", precision="fp16")
    for _ in range(20):
        trainer.train_step(STEEP, loss_scale=1)
        assert not trainer.all_finite
    trainer.train_step(x=GOOD, loss_scale=100)
    assert (trainer.all_finite, trainer.step, trainer.loss_scaler.loss_scale) == (True, 1, 2**16)
    with pytest.raises(onnxtrain.Error, match="does not scale its loss"):
        onnxtrain.Trainer(roots(), "cost").train_step(GOOD, loss_scale=2)


@pytest.mark.parametrize(
    "settings",
    [
        {"loss_scale": 0},
        {"loss_scale": float("nan")},
        {"loss_scale": 2**25},
        {"min_loss_scale": -1},
        {"max_loss_scale": float("inf")},
        {"up_scale_window": 0},
        {"growth_factor": 0.5},
        {"backoff_factor": 1},
        {"patience": -1},
    ],
)
def test_a_bad_setting_is_named(settings):
    with pytest.raises(onnxtrain.Error, match=f"^{next(iter(settings))} is"):
        DynamicLossScaler(**settings)


def test_an_update_that_the_engine_would_not_call_is_refused():
    class Own(LossScaler):
        def update(self, train_step_info):
            return 1.0

    with pytest.raises(TypeError, match=r"Own\.update"):
        onnxtrain.Trainer(classifier(), loss_scaler=Own(2))


def test_a_checkpoint_serves_trainers_with_and_without_a_scaler():
    plain, scaled = (onnxtrain.Trainer(roots(), "cost", precision=p) for p in ("fp32", "fp16"))
    plain.save("plain.ckpt")
    scaled.train_step(STEEP)
    scaled.save("scaled.ckpt")
    plain.load("scaled.ckpt")
    scaled.load("plain.ckpt")
    assert scaled.loss_scaler.loss_scale == 2**16
    for scaler, expected in [(LossScaler(8), 8), (DynamicLossScaler(True, 2, 5, 1, 64), 64)]:
        onnxtrain.Trainer(roots(), "cost", loss_scaler=scaler).load("scaled.ckpt")
        assert (scaler.loss_scale, scaler.skipped_steps) == (expected, 1)


def test_every_front_reports_skipped_steps_and_resumes():
    onnx.save(roots(), "roots.onnx")
    np.savez("rows.npz", x=np.concatenate([GOOD, GOOD, STEEP, GOOD, GOOD]))
    line = (
        "fit roots.onnx rows.npz --loss cost --batch-size 8 --no-shuffle --precision fp16 "
        "--loss-scale 100 --up-scale-window 3 --growth-factor 3 --backoff-factor 0.25 "
        "--min-loss-scale 2 --max-loss-scale 200 --patience 1 --moments bf16"
    )
    output = command(f"{line} --epochs 3 -o a.onnx")
    assert re.findall(r"skipped 1 step, loss scale (\S+)", output) == ["25", "18.75", "14.0625"]
    command(f"{line} -o b.onnx --checkpoint run.ckpt")
    assert "14.0625" in command(f"{line} --epochs 3 -o b.onnx --checkpoint run.ckpt --resume")
    assert "static loss scale of 100" in command(
        f"{line.replace('patience 1', 'patience 0')} --static-loss-scale -o x.onnx", 1
    )

    settings = {"loss_scale": 100, "up_scale_window": 3, "growth_factor": 3, "backoff_factor": 0.25}
    optimizer, scaler = AdamW(moments="bf16"), DynamicLossScaler(**settings)
    trainer = onnxtrain.Trainer(roots(), "cost", optimizer, precision="fp16", loss_scaler=scaler)
    history = trainer.fit("rows.npz", 3, 8, shuffle=False)
    assert (history[-1]["skipped_steps"], history[-1]["loss_scale"]) == (1, 14.0625)
    trainer.export("c.onnx")

    c = Library()
    options = c.options(loss="cost", precision="fp16", moments="bf16", **settings)
    trainer, data = c.get("trainer_create", "roots.onnx", options), c.get("arrays_load", "rows.npz")
    fit = c.options(epochs=3, batch_size=8, shuffle=0)
    assert list(c.named("trainer_fit", trainer, data, None, fit)["skipped_steps"]) == [1, 1, 1]
    c.get("trainer_scaled_step", trainer, data, 4, kind=ctypes.c_double)
    assert not c.get("trainer_all_finite", trainer, kind=ctypes.c_bool)
    c.call("trainer_export", trainer, "d.onnx")
    assert same_files("a.onnx", "b.onnx", "c.onnx", "d.onnx")
    scaler = c.get("trainer_loss_scaler", trainer)
    assert c.get("loss_scaler_skipped_steps", scaler, kind=ctypes.c_int64) == 3
    c.call("loss_scaler_set_scale", scaler, 7)
    assert c.get("loss_scaler_get_scale", scaler, kind=ctypes.c_double) == 7
    c.call("loss_scaler_reset", scaler)
    assert c.get("loss_scaler_get_scale", scaler, kind=ctypes.c_double) == 100


class Loop:
    """A Module with its optimizer and schedule."""

    def __init__(self, checkpoint="checkpoint", **options):
        self.state = api.CheckpointState.load_checkpoint(checkpoint)
        self.module = api.Module("training_model.onnx", self.state, **options)
        self.optimizer = api.Optimizer("optimizer_model.onnx", self.module)
        self.schedule = api.LinearLRScheduler(self.optimizer, 0, 10, 0.1)

    def step(self, *batches, **scale):
        self.module.lazy_reset_grad()
        for batch in batches:
            self.module(batch, **scale)
        self.optimizer.step()
        self.schedule.step()

    def progress(self):
        parameters = self.module.get_contiguous_parameters().numpy().tolist()
        return parameters, self.optimizer.get_learning_rate()


@pytest.fixture
def generated(project):
    artifacts.generate_artifacts(
        roots(), ["p", "gain", "shift"], ["mean", "var"], optimizer=artifacts.OptimType.AdamW
    )


@pytest.mark.usefixtures("generated")
def test_a_module_has_unscaled_gradients_and_its_optimizer_skips():
    plain, scaled = Loop(), Loop(precision="fp16")
    for _ in range(3):
        scaled.step(STEEP)
        assert not scaled.optimizer.all_finite
        assert scaled.progress() == plain.progress()
        for loop in (plain, scaled):
            loop.step(GOOD, GOOD * 2)
        assert scaled.optimizer.all_finite
        assert np.array_equal(scaled.state.parameters["p"].grad, plain.state.parameters["p"].grad)
    scaled.step(STEEP, loss_scale=4)
    assert (scaled.optimizer.all_finite, scaled.module.loss_scaler.loss_scale) == (False, 2**13)
    with pytest.raises(onnxtrain.Error, match="is NaN, infinite or too large"):
        scaled.step(-GOOD, GOOD)


@pytest.mark.usefixtures("generated")
@pytest.mark.parametrize("file_format", ["ort", "onnxtrain"])
def test_a_modules_scaler_is_in_its_checkpoint(file_format):
    first = Loop(loss_scaler=DynamicLossScaler(up_scale_window=2))
    for batch in (STEEP, STEEP, GOOD):
        first.step(batch)
    api.CheckpointState.save_checkpoint(first.state, "saved", True, format=file_format)
    second = Loop("saved", loss_scaler=DynamicLossScaler(up_scale_window=2))
    for loop in (first, second):
        loop.step(GOOD)
        assert (loop.module.loss_scaler.loss_scale, loop.module.loss_scaler.skipped_steps) == (
            2**15,
            2,
        )
    assert second.progress() == first.progress()


@pytest.mark.usefixtures("generated")
def test_a_session_in_c_skips():
    c = Library()
    files = "training_model.onnx", None, "optimizer_model.onnx"
    options = c.options(precision="fp16", moments="bf16")
    session = c.get("session_create", c.get("state_load", "checkpoint"), *files, options)
    for step, batch, scale in [("train", STEEP, []), ("scaled", STEEP, [4]), ("train", GOOD, [])]:
        c.call("session_lazy_reset_grad", session)
        inputs = (ctypes.c_void_p * 1)(c.view(batch))
        c.call(f"session_{step}_step", session, inputs, 1, *scale, None, 0)
        c.call("session_optimizer_step", session)
        assert c.get("session_all_finite", session, kind=ctypes.c_bool) == (batch is GOOD)
    scaler = c.get("session_loss_scaler", session)
    assert c.get("loss_scaler_get_scale", scaler, kind=ctypes.c_double) == 2**15
