"""PyTorch's step at its best: channels-last, fused AdamW and denormals flushed."""

from collections.abc import Callable

import torch
from torch import nn

from files import Task
from wide_workloads import ALL_WORKLOADS
from workloads import Batch


def cross_entropy(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """PyTorch is fastest on a matrix with the classes last, which channels-last images are."""
    classes_last = logits.movedim(1, -1) if logits.ndim == 4 else logits
    return nn.functional.cross_entropy(classes_last.flatten(0, -2), labels.flatten())


def make_step(
    model: nn.Module, batch: Batch, evaluates: bool, compiled: bool = False, bfloat16: bool = False
) -> Callable[[], float]:
    *inputs, labels = batch
    if inputs[0].ndim == 4:
        model.to(memory_format=torch.channels_last)
        inputs[0] = inputs[0].contiguous(memory_format=torch.channels_last)

    def forward() -> torch.Tensor:
        return cross_entropy(model(*inputs), labels)

    if bfloat16:
        forward = torch.autocast("cpu", torch.bfloat16)(forward)
    if compiled:
        forward = torch.compile(forward)
    if evaluates:
        return torch.inference_mode()(lambda: forward().item())
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], fused=True)

    def step() -> float:
        optimizer.zero_grad()
        loss = forward()
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def open_step(task: Task, compiled: bool = False) -> Callable[[], float]:
    torch.set_flush_denormal(True)  # Before the threads start, so that they inherit it.
    torch.set_num_threads(task.threads)
    model, _ = ALL_WORKLOADS[task.files.workload].model_and_batch(task.with_dropout)
    batch = tuple(map(torch.from_numpy, task.batch))
    return make_step(model, batch, task.facts.evaluates, compiled, task.precision == "bf16")
