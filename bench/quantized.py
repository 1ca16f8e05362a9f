"""Measures the time and the peak memory of the lora workload, with 4-bit frozen weights."""

import argparse
import json
import logging
import shutil
from dataclasses import asdict, replace

import onnx
from onnxruntime.quantization import matmul_nbits_quantizer

from files import Files
from prepare import CHECKED_STEPS, prepared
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


def measure(files: Files, threads: int) -> dict[str, str]:
    with Worker(OURS, files, threads) as worker:
        first = worker.take_turn(1)
        turn = worker.take_turn(CHECKED_STEPS)
    return {
        "File, MB": figure(files.model_path(with_dropout=False).stat().st_size / 1e6),
        "First loss": f"{first.losses[0]:.4f}",
        "Last loss": f"{turn.losses[-1]:.4f}",
        "Step, ms": figure(turn.milliseconds),
        "Peak, MB": figure(turn.peak_megabytes),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--limits", nargs="*", default=["400MB"], help="each a memory_limit")
    options = parser.parse_args()
    logging.disable(logging.WARNING)  # The quantizer reports each node.
    floats = prepared("lora")
    files = quantized(floats)
    rows = [{"Weights": "float32", "memory_limit": "none"} | measure(floats, options.threads)]
    for limit in [None, *options.limits]:
        set_limit(files, floats, limit)
        row = {"Weights": "4 bits", "memory_limit": limit or "none"}
        rows.append(row | measure(files, options.threads))
    print_table(rows)


if __name__ == "__main__":
    main()
