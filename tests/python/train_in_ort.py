"""Trains the artifacts in FOLDER on its batches.npz, with the real ONNX Runtime Training."""

import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[2] / "bench"))
from system_ort import skip_training_package_init


def train(folder, rate):
    from onnxruntime.training import api

    state = api.CheckpointState.load_checkpoint(folder / "checkpoint")
    module = api.Module(folder / "training_model.onnx", state, folder / "eval_model.onnx")
    optimizer = api.Optimizer(folder / "optimizer_model.onnx", module)
    optimizer.set_learning_rate(rate)
    arrays = list(np.load(folder / "batches.npz").values())
    losses = []
    for batch in zip(arrays[::2], arrays[1::2], strict=True):
        losses.append(module(*batch))
        optimizer.step()
        module.lazy_reset_grad()
    losses.append(module.eval()(*batch))
    api.CheckpointState.save_checkpoint(state, folder / "trained")
    saved = api.CheckpointState.load_checkpoint(folder / "trained")
    np.savez(folder / "results.npz", losses=losses, **{n: p.data for n, p in saved.parameters})


if __name__ == "__main__":
    skip_training_package_init()
    train(Path(sys.argv[1]), float(sys.argv[2]))
