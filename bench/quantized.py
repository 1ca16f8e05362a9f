"""Measures the time and the peak memory of the lora workload, with 4-bit frozen weights."""

import argparse
import json
import logging
import shutil
import statistics
from contextlib import ExitStack
from dataclasses import asdict, replace

import onnx
from onnxruntime.quantization import matmul_nbits_quantizer

from files import Files
from prepare import prepared
from process import Worker
from systems import OURS
from tables import figure, print_table

BLOCK_SIZE = 32


def fold_transposes(model: onnx.ModelProto) -> None:
    """The export leaves each frozen matrix behind a Transpose, where the quantizer misses it."""
    graph = model.graph
    frozen = {tensor.name: tensor for tensor in graph.initializer if "lora_" not in tensor.name}
    for node in [n for n in graph.node if n.op_type == "Transpose" and n.input[0] in frozen]:
        matrix = onnx.numpy_helper.to_array(frozen[node.input[0]]).T
        graph.initializer.append(onnx.numpy_helper.from_array(matrix, node.output[0]))
        graph.node.remove(node)


def quantized(floats: Files) -> Files:
    """The workload after ONNX Runtime's quantizer, which is kept away from the adapters."""
    files = Files(f"{floats.workload}-4-bits")
    if files.facts_path.exists() and files.facts().made_from == floats.facts().made_from:
        return files
    model = onnx.load(floats.model_path(with_dropout=False))
    fold_transposes(model)
    config = matmul_nbits_quantizer.DefaultWeightOnlyQuantConfig(
        BLOCK_SIZE, op_types_to_quantize=("MatMul", "Gather")
    )
    adapters = [node.name for node in model.graph.node if "lora_" in node.name]
    quantizer = matmul_nbits_quantizer.MatMulNBitsQuantizer(
        model, nodes_to_exclude=adapters, algo_config=config
    )
    quantizer.process()
    files.folder.mkdir(parents=True, exist_ok=True)
    onnx.save(quantizer.model.model, files.model_path(with_dropout=False))
    shutil.copy(floats.batch_path, files.batch_path)
    shutil.copy(floats.facts_path, files.facts_path)
    return files


def set_limit(files: Files, floats: Files, limit: str | None) -> None:
    facts = floats.facts()
    facts = replace(facts, trainer_options=facts.trainer_options | {"memory_limit": limit})
    files.facts_path.write_text(json.dumps(asdict(facts)))


def race(workers: list[Worker], rounds: int) -> list[dict[str, str]]:
    """The workers take their steps in turn, after one each that compiles."""
    turns = [[worker.take_turn(1) for worker in workers] for _ in range(1 + rounds)]
    return [
        {
            "First loss": f"{first.losses[0]:.4f}",
            "Last loss": f"{rest[-1].losses[0]:.4f}",
            "Step, ms": figure(statistics.median(turn.milliseconds for turn in rest)),
            "Peak, MB": figure(rest[-1].peak_megabytes),
        }
        for first, *rest in zip(*turns, strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--limits", nargs="*", default=["400MB"], help="each a memory_limit")
    options = parser.parse_args()
    logging.disable(logging.WARNING)  # The quantizer reports each node.
    floats = prepared("lora")
    files = quantized(floats)
    rows = [{"Weights": "float32", "memory_limit": "none"}]
    with ExitStack() as stack:
        workers = [stack.enter_context(Worker(OURS, floats, options.threads))]
        for limit in [None, *options.limits]:
            set_limit(files, floats, limit)
            workers.append(stack.enter_context(Worker(OURS, files, options.threads)))
            rows.append({"Weights": "4 bits", "memory_limit": limit or "none"})
        results = race(workers, options.rounds)
    print_table([row | result for row, result in zip(rows, results, strict=True)])


if __name__ == "__main__":
    main()
