"""The lora workload's step with its own adapters, and with those that `lora=` adds in their place.

Run `./dev bench` first, which exports the workload.
"""

import statistics
import time

import onnx

import onnxtrain
from files import Files

ROUNDS = 7
TARGETS = ["*q_proj*", "*v_proj*"]


def without_adapters(model: onnx.ModelProto) -> onnx.ModelProto:
    graph = model.graph
    for node in graph.node:
        if node.name.endswith("_proj/Add"):
            node.op_type = "Identity"
            del node.input[1]
    needed = {output.name for output in graph.output}
    for index in reversed(range(len(graph.node))):
        if needed.intersection(graph.node[index].output):
            needed.update(graph.node[index].input)
        else:
            del graph.node[index]
    return model


def main() -> None:
    files = Files("lora")
    path, batch = files.model_path(with_dropout=False), files.batch()
    plain = without_adapters(onnx.load(path))
    trainers = {
        "in the file": onnxtrain.Trainer(path, trainable="*lora*"),
        "lora=": onnxtrain.Trainer(plain, lora=onnxtrain.LoRA(targets=TARGETS)),
    }
    times: dict[str, list[float]] = {name: [] for name in trainers}
    for _ in range(1 + ROUNDS):
        for name, trainer in trainers.items():
            start = time.perf_counter()
            trainer.train_step(*batch)
            times[name].append(1000 * (time.perf_counter() - start))
    for name, (_, *warm) in times.items():
        print(f"{name:12} median {statistics.median(warm):.0f} ms, least {min(warm):.0f} ms")


if __name__ == "__main__":
    main()
