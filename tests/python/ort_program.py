"""One program for both packages: ort_program.py PACKAGE, with a list of jobs on its input.

PACKAGE is onnxtrain or onnxruntime.training. It prints each job's result, as JSON.
"""

import importlib
import importlib.util
import json
import sys
from pathlib import Path

import numpy as np

# ORT's package imports torch when it starts, though none of these modules use it.
if sys.argv[1] != "onnxtrain":
    sys.modules[sys.argv[1]] = importlib.util.module_from_spec(
        importlib.util.find_spec(sys.argv[1])
    )
api, artifacts = (importlib.import_module(f"{sys.argv[1]}.{name}") for name in ("api", "artifacts"))


def generate(model, trained, frozen, folder, loss="CrossEntropyLoss", **options):
    Path(folder).mkdir()
    artifacts.generate_artifacts(
        model,
        requires_grad=trained,
        frozen_params=frozen,
        loss=loss and artifacts.LossType[loss],
        optimizer=artifacts.OptimType.AdamW,
        artifact_directory=folder,
        **options,
    )


def train(folder, data, steps, checkpoint=None, save=None, suffix="onnx"):
    """The losses of the training steps, and then of one evaluation."""
    folder = Path(folder)
    state = api.CheckpointState.load_checkpoint(checkpoint or folder / "checkpoint")
    module = api.Module(folder / f"training_model.{suffix}", state, folder / f"eval_model.{suffix}")
    optimizer = api.Optimizer(folder / f"optimizer_model.{suffix}", module)
    batches = list(zip(*np.load(data).values(), strict=True))
    losses = []
    for step in range(*steps):
        losses.append(float(module(*batches[step % len(batches)])))
        optimizer.step()
        module.lazy_reset_grad()
    if save:
        state.properties["steps"] = steps[1]
        api.CheckpointState.save_checkpoint(state, save, include_optimizer_state=True)
    if checkpoint:
        assert state.properties["steps"] == steps[0]
    return [*losses, float(module.eval()(*batches[0]))]


def run(job):
    try:
        return generate(**job) if "model" in job else train(**job)
    except Exception as error:
        return str(error)


print(json.dumps([run(job) for job in json.load(sys.stdin)]))
