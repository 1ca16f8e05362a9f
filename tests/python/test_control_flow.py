"""Loops, branches, functions and shapes that depend on the data, across changing batches."""

import numpy as np
import onnx
import pytest
import torch

import onnxtrain
from support import normal, parse, state_of

WEIGHTS = normal(4, 4) / 2


def assert_trains_like(model, function, batches):
    """The model's output `cost` follows `function(w, *batch)` under SGD."""
    trainer = onnxtrain.Trainer(model, "cost", onnxtrain.optim.SGD(lr=0.01))
    w = torch.tensor(WEIGHTS, dtype=torch.float64, requires_grad=True)
    for batch in batches:
        cost = function(w, *[torch.from_numpy(x).to(w.dtype) for x in batch])
        assert trainer.train_step(*batch) == pytest.approx(cost.item(), rel=1e-4, abs=1e-6)
        w = w - 0.01 * torch.autograd.grad(cost, w)[0]
    np.testing.assert_allclose(trainer.parameters()["w"], w.detach(), rtol=1e-4, atol=1e-6)


def batches(*lengths):
    return [(normal(length, 4, seed=seed),) for seed, length in enumerate(lengths)]


def test_a_branch_on_an_activation():
    graph = """net (float[n, 4] x) => (float cost) <float zero = {0}> {
        y = MatMul(x, w)
        total = ReduceSum<keepdims = 0>(y)
        positive = Greater(total, zero)
        z = If(positive) <
            then_branch = a () => (float[n, 4] t) { t = Tanh(y) },
            else_branch = b () => (float[n, 4] e) { e = MatMul(y, w) }>
        cost = ReduceSum<keepdims = 0>(z)
    }"""
    taken = set()

    def function(w, x):
        y = x @ w
        taken.add(bool(y.sum() > 0))
        return (y.tanh() if y.sum() > 0 else y @ w).sum()

    assert_trains_like(parse(graph, w=WEIGHTS), function, batches(3, 3, 3, 3, 5, 5, 3, 3))
    assert len(taken) == 2


def test_a_loop_that_runs_until_its_state_is_small():
    graph = """net (float[n, 4] x) => (float cost) <bool yes = {1}, float half = {0.5}> {
        last, sizes = Loop("", yes, x) <body = step (int64 i, bool c, float[n, 4] h)
                => (bool more, float[n, 4] next, float size) {
            mixed = MatMul(h, w)
            squashed = Tanh(mixed)
            next = Mul(squashed, half)
            size = ReduceL2<keepdims = 0>(next)
            limit = Constant<value = float {0.1}>()
            more = Greater(size, limit)
        }>
        cost = ReduceSum<keepdims = 0>(sizes)
    }"""

    def function(w, h):
        sizes = []
        while not sizes or sizes[-1] > 0.1:
            h = (h @ w).tanh() / 2
            sizes.append(h.norm())
        return sum(sizes)

    assert_trains_like(parse(graph, w=WEIGHTS), function, batches(1, 9, 9, 1, 40))


def test_a_reversed_scan_over_a_changing_length():
    graph = """net (float[n, 4] x) => (float cost) {
        start = Constant<value = float[4] {1, 0, 0, 1}>()
        last, states = Scan(start, x) <num_scan_inputs = 1, scan_input_directions = [1],
                scan_output_directions = [1], body = step (float[4] h, float[4] row)
                => (float[4] next, float[4] out) {
            mixed = MatMul(h, w)
            next = Add(mixed, row)
            out = Tanh(next)
        }>
        weighted = Mul(states, x)
        cost = ReduceSum<keepdims = 0>(weighted)
    }"""

    def function(w, x):
        h, cost = torch.tensor([1, 0, 0, 1], dtype=w.dtype), 0
        for row in x.flip(0):
            h = h @ w + row
            cost = cost + h.tanh() @ row
        return cost

    assert_trains_like(parse(graph, w=WEIGHTS), function, batches(3, 7, 2, 3))


def test_rows_chosen_by_the_data_even_none():
    graph = """net (float[n, 4] x) => (float cost) <float one = {1}> {
        y = MatMul(x, w)
        large = Greater(x, one)
        places = NonZero(large)
        pairs = Transpose(places)
        chosen = GatherND(y, pairs)
        cost = ReduceSumSquare<keepdims = 0>(chosen)
    }"""
    data = [*batches(6, 6, 6, 6), (np.zeros((6, 4), np.float32),), *batches(6, 20)]
    assert_trains_like(parse(graph, w=WEIGHTS), lambda w, x: (x @ w)[x > 1].square().sum(), data)


def test_nested_functions_with_attributes():
    model = parse(
        """net (float[n, 4] x) => (float cost) {
            y = custom.Twice<slope = 0.3>(x, w)
            cost = ReduceSum<keepdims = 0>(y)
        }
        <domain: "custom", opset_import: ["" : 17, "custom" : 1]>
        Twice <slope> (a, m) => (c) {
            b = custom.Layer<leak: float = @slope>(a, m)
            c = custom.Layer(b, m)
        }
        <domain: "custom", opset_import: ["" : 17]>
        Layer <leak: float = 0.5> (a, m) => (c) {
            b = MatMul(a, m)
            c = LeakyRelu<alpha: float = @leak>(b)
        }""",
        w=WEIGHTS,
    )
    leaky = torch.nn.functional.leaky_relu
    assert_trains_like(model, lambda w, x: leaky(leaky(x @ w, 0.3) @ w, 0.5).sum(), batches(3, 5))


def test_a_function_that_calls_itself_is_refused():
    text = """net (float[4, 4] x) => (float[4, 4] y) { z = Add(x, w) y = custom.Again(z) }
    <domain: "custom", opset_import: ["custom" : 1]> Again (a) => (b) { b = custom.Again(a) }"""
    with pytest.raises(onnxtrain.Error, match="nest more than"):
        onnxtrain.Trainer(parse(text, w=WEIGHTS), "mse").train_step(WEIGHTS, WEIGHTS)


def test_an_endless_loop_is_refused():
    graph = """net (float[4, 4] x) => (float[4, 4] y) <bool yes = {1}> {
        y = Loop("", yes, x) <body = step (int64 i, bool c, float[4, 4] h)
            => (bool more, float[4, 4] next) { more = Identity(c) next = Add(h, w) }>
    }"""
    trainer = onnxtrain.Trainer(parse(graph, w=WEIGHTS), "mse")
    before = state_of(trainer)
    with pytest.raises(onnxtrain.Error, match=r"Loop.*past the limit"):
        trainer.train_step(WEIGHTS, WEIGHTS)
    assert state_of(trainer) == before


def test_text_is_refused_only_where_the_loss_needs_it():
    graph = """net (float[4, 4] x) => (float[4, 4] y, string[4, 4] words) {
        y = Add(x, w)
        letters = Cast<to = 8>(y)
        words = StringConcat(letters, letters)
    }"""
    model = parse(graph, opset=20, w=WEIGHTS)
    onnx.checker.check_model(model)
    assert onnxtrain.Trainer(model, "mse", output="y").train_step(-WEIGHTS, 0 * WEIGHTS) == 0
    with pytest.raises(onnxtrain.Error, match="StringConcat"):
        onnxtrain.Trainer(model, "mse", output="words")


def test_a_weight_behind_a_fourier_transform_trains():
    graph = """net (float[n, 4] x) => (float cost) <int64[1] last = {-1}> {
        y = MatMul(x, w)
        signal = Unsqueeze(y, last)
        spectrum = DFT(signal)
        cost = ReduceSumSquare<keepdims = 0>(spectrum)
    }"""
    assert_trains_like(
        parse(graph, w=WEIGHTS),
        lambda w, x: torch.fft.fft(x @ w).abs().square().sum(),
        batches(2, 3),
    )
