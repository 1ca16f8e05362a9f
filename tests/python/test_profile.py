import json
import os
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxtrain
from support import classifier, examples, normal, parse, state_of

pytestmark = pytest.mark.usefixtures("project")


def test_counts_the_arithmetic_and_the_bytes_of_each_kernel():
    graph = "net (float[n, 40] x) => (float[n, 30] y) { [product] y = MatMul(x, w) }"
    trainer = onnxtrain.Trainer(parse(graph, w=normal(40, 30)), "mse")
    with trainer.profile("trace.json") as profile:
        for _ in range(3):
            trainer.train_step(normal(50, 40), normal(50, 30))
    assert profile.steps == 3
    products = [kernel for kernel in profile.kernels if kernel.op == "matmul"]
    assert [kernel.phase for kernel in products] == ["forward", "backward"]
    for kernel in products:
        assert "'product'" in kernel.node
        assert (kernel.calls, kernel.flops) == (3, 3 * 2 * 50 * 40 * 30)
        assert kernel.bytes == 3 * 4 * (50 * 40 + 40 * 30 + 50 * 30)
    assert "matmul, forward: [50, 40] [40, 30] -> [50, 30]" in str(profile)

    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    assert len(events) == sum(kernel.calls for kernel in profile.kernels)
    starts, lengths = (np.array([event[key] for event in events]) for key in ("ts", "dur"))
    assert np.all(starts[1:] >= starts[:-1] + lengths[:-1] - 1e-3)
    assert lengths.sum() == pytest.approx(1e6 * sum(kernel.seconds for kernel in profile.kernels))


def test_changes_no_result_and_ends_with_its_block():
    watched, plain = onnxtrain.Trainer("model.onnx"), onnxtrain.Trainer("model.onnx")
    with watched.profile() as profile:
        watched.fit(examples(64), batch_size=16, progress=False)
        with pytest.raises(onnxtrain.Error, match="already running"), watched.profile():
            pass
    plain.fit(examples(64), batch_size=16, progress=False)
    assert state_of(watched) == state_of(plain)
    watched.train_step(*examples(8))
    assert profile.steps == 4
    with pytest.raises(onnxtrain.Error, match="label"), watched.profile() as empty:
        watched.train_step(normal(2, 4), [0, 9])
    assert str(empty) == "No step was run.\n"


def test_a_nodes_name_stays_text_in_the_trace():
    model = classifier()
    model.graph.node[0].name = name = '"},\n</script>\\'
    onnx.save(model, "model.onnx")
    line = "onnxtrain fit model.onnx train.npz -o out.onnx --profile -q"
    assert "GFLOP/s" in subprocess.check_output(line.split(), text=True)
    events = json.loads(Path("profile.json").read_text())["traceEvents"]
    assert any(name in event["args"]["node"] for event in events)


@pytest.mark.parametrize(("limit", "status"), [("avx2", 0), ("sse2", 0), ("avx9", 1)])
def test_the_instruction_set_can_be_limited(limit, status):
    line = "onnxtrain fit model.onnx train.npz -o out.onnx -q"
    variables = os.environ | {"ONNXTRAIN_MAX_ISA": limit}
    result = subprocess.run(line.split(), env=variables, capture_output=True, text=True)
    assert result.returncode == status
    assert ("must be avx2 or sse2" in result.stderr) == bool(status)
