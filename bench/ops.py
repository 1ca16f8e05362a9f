"""Times each op family, forward and backward, beside PyTorch eager, and prints a Markdown table.

A step is a trainable bias, the op, a mean squared error and SGD. The bias makes both systems take
the gradient of the op's input. Images are channels-last in memory, as they are between layers.
"""

import argparse
import io
import os
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import onnxtrain
from op_cases import CASES, RMS_EPSILON, Case
from systems import TUNED_ALLOCATOR

# Both are read at start-up. OpenMP's threads would otherwise spin for 200 ms after PyTorch's turn,
# on a core that the other system needs.
SPIN_MILLISECONDS = 15
ENVIRONMENT = TUNED_ALLOCATOR | {"KMP_BLOCKTIME": str(SPIN_MILLISECONDS)}

Step = Callable[[], float]


class Harness(nn.Module):
    """Takes and gives arrays with their features last, whatever the op's own order."""

    def __init__(self, case: Case) -> None:
        super().__init__()
        self.layout = case.layout
        self.body = case.build()
        features = case.shape[1 if case.layout == "image" else -1]
        self.bias = None if case.layout == "ids" else nn.Parameter(torch.zeros(features))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.bias is not None:
            x = x + self.bias
        if self.layout != "image":
            return self.body(x)
        inner = range(1, x.ndim - 1)
        return self.body(x.permute(0, x.ndim - 1, *inner)).permute(0, *(i + 1 for i in inner), 1)


def input_for(case: Case) -> torch.Tensor:
    if case.layout == "ids":
        return torch.randint(0, case.build().num_embeddings, case.shape)
    x = torch.randn(case.shape)
    return x.movedim(1, -1).contiguous() if case.layout == "image" else x


def rms_norm_symbolic(graph: Any, x: Any, _shape: Any, scale: Any, _epsilon: Any) -> Any:
    """The fast exporter has no rule for RMSNorm."""
    return graph.op("SimplifiedLayerNormalization", x, scale, epsilon_f=RMS_EPSILON)


def exported(model: nn.Module, x: torch.Tensor) -> bytes:
    file = io.BytesIO()
    torch.onnx.register_custom_op_symbolic("aten::rms_norm", rms_norm_symbolic, 20)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            model,
            (x,),
            file,
            dynamo=False,
            opset_version=20,
            training=torch.onnx.TrainingMode.PRESERVE,
            do_constant_folding=False,
        )
    return file.getvalue()


def steps_for(case: Case, threads: int) -> tuple[Step, Step]:
    """Ours and PyTorch's, from the same weights."""
    rate = 1e-3
    torch.manual_seed(0)
    model, x = Harness(case), input_for(case)
    target = torch.randn(model(x).shape)
    trainer = onnxtrain.Trainer(
        exported(model, x), "mse", onnxtrain.optim.SGD(rate), threads=threads
    )
    optimizer = torch.optim.SGD(model.parameters(), rate, fused=True)
    arrays = x.numpy(), target.numpy()

    def pytorch_step() -> float:
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(x), target)
        loss.backward()
        optimizer.step()
        return loss.item()

    return lambda: trainer.train_step(*arrays), pytorch_step


def step_times(step: Step, seconds: float) -> list[float]:
    time.sleep(2 * SPIN_MILLISECONDS / 1000)
    step()
    times: list[float] = []
    while len(times) < 3 or sum(times) < seconds:
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return times


def compare(name: str, options: argparse.Namespace) -> list[float]:
    """The median milliseconds of each system, which take turns so that drift hits both."""
    steps = steps_for(CASES[name], options.threads)
    for _ in range(2):
        ours, theirs = (step() for step in steps)
        torch.testing.assert_close(
            ours, theirs, rtol=1e-3, atol=0, msg=f"{name}: the losses differ"
        )
    times: list[list[float]] = [[], []]
    for _ in range(options.rounds):
        for step, taken in zip(steps, times, strict=True):
            taken += step_times(step, options.seconds)
    return [statistics.median(taken) * 1000 for taken in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "words", nargs="*", help="time only the families with one of these in their name"
    )
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=0.08, help="for each system in each round")
    options = parser.parse_args()
    names = [name for name in CASES if any(word in name for word in options.words or [""])]
    if not names:
        parser.error(f"no family matches. They are: {'; '.join(CASES)}")

    torch.set_flush_denormal(True)
    torch.set_num_threads(options.threads)
    print("| Op | Input | onnxtrain, ms | PyTorch eager, ms | Speed-up |\n|-|-|-|-|-|")
    for name in names:
        ours, theirs = compare(name, options)
        shape = "x".join(map(str, CASES[name].shape))
        print(
            f"| {name} | {shape} | {ours:.3g} | {theirs:.3g} | {theirs / ours:.2f}x |", flush=True
        )


if __name__ == "__main__":
    if not ENVIRONMENT.items() <= os.environ.items():
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | ENVIRONMENT)
    main()
