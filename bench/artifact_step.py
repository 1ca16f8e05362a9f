"""A step on the artifacts that ORT Training makes of a workload, through either package's API."""

import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

from files import ROOT, Task


def artifacts_for(task: Task) -> Path:
    """They are generated once, in another process, as they are before a deployment."""
    folder = task.files.folder / f"ort-{task.model_path.stem}"
    if not (folder / "optimizer_model.onnx").exists():
        folder.mkdir(exist_ok=True)
        python = ROOT / ".env" / "ort" / "bin" / "python"
        script = Path(__file__).with_name("ort_artifacts.py")
        command = [python, script, task.model_path, *task.facts.trainable]
        result = subprocess.run(command, cwd=folder, stderr=subprocess.PIPE, text=True)
        if result.returncode:
            sys.stderr.write(result.stderr)
            reason = result.stderr.strip().rpartition("\n")[2] or f"status {result.returncode}"
            raise RuntimeError(f"generate_artifacts failed: {reason}")
    return folder


def open_artifacts(task: Task, package: ModuleType, api: ModuleType) -> Callable[[], float]:
    folder = artifacts_for(task)
    options = package.SessionOptions()
    options.intra_op_num_threads = task.threads
    options.add_session_config_entry("session.set_denormal_as_zero", "1")
    state = api.CheckpointState.load_checkpoint(folder / "checkpoint")
    module = api.Module(folder / "training_model.onnx", state, session_options=options)
    optimizer = api.Optimizer(folder / "optimizer_model.onnx", module)
    *inputs, labels = task.batch

    def step() -> float:
        loss = module(*inputs, labels.ravel())
        optimizer.step()
        module.lazy_reset_grad()
        return float(loss)

    return step
