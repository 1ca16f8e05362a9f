"""Exports a workload and records what its steps must give, unless that is already on disk."""

import hashlib
import json
import logging
import shutil
from dataclasses import asdict
from importlib.metadata import version

import numpy as np
import torch

from files import ROOT, Facts, Files
from flops import FlopCounter
from system_pytorch import make_step
from wide_workloads import ALL_WORKLOADS
from workloads import WORKLOADS, Workload

CHECKED_STEPS = 3
# What is on disk is made again when one of these changes.
SOURCES = (
    "tests/python/models.py",
    "bench/flops.py",
    "bench/ort_artifacts.py",
    "bench/prepare.py",
    "bench/wide_models.py",
    "bench/wide_workloads.py",
    "bench/workloads.py",
)

logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # It lists the absent torchvision's ops.


def digest_of_sources() -> str:
    texts = [(ROOT / path).read_text() for path in SOURCES]
    versions = [torch.__version__, version("transformers")]
    return hashlib.sha256("".join(texts + versions).encode()).hexdigest()


def save_arrays_and_measure(workload: Workload, files: Files) -> Facts:
    model, batch = workload.model_and_batch(with_dropout=False)
    np.savez(files.batch_path, *batch)
    if files.workload in WORKLOADS:  # JAX reads them, and runs only these.
        np.savez(files.weights_path, **model.state_dict())
    step = make_step(model, batch, workload.evaluates)
    with FlopCounter() as counter:
        losses = [step()]
    losses += [step() for _ in range(CHECKED_STEPS - 1)]
    return Facts(
        trainer_options={"trainable": workload.trainable} if workload.trainable else {},
        evaluates=workload.evaluates,
        dropout=workload.dropout,
        reference_losses=losses,
        flops=counter.flops,
        trainable=[name for name, weight in model.named_parameters() if weight.requires_grad],
        made_from=digest_of_sources(),
    )


def prepared(name: str) -> Files:
    workload, files = ALL_WORKLOADS[name], Files(name)
    if files.facts_path.exists():
        made_from = json.loads(files.facts_path.read_text()).get("made_from")
        if made_from == digest_of_sources():
            return files
    shutil.rmtree(files.folder, ignore_errors=True)
    files.folder.mkdir(parents=True)
    for with_dropout in {False, workload.dropout > 0}:
        workload.export(files.model_path(with_dropout), with_dropout)
    files.facts_path.write_text(json.dumps(asdict(save_arrays_and_measure(workload, files))))
    return files
