"""Convolutions, pooling, resampling and norms: values and gradients against other libraries."""

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from onnx import helper, numpy_helper

import models
import onnxtrain
from support import assert_gradients_match, normal, run_in_onnxruntime


def model_of(op, inputs, opset=22, before=(), **attributes):
    """`op` on initializers, of which the first is scaled by the model's input."""
    names = [f"in{i}" if array is not None else "" for i, array in enumerate(inputs)]
    nodes = [
        helper.make_node("Mul", ["in0", "one"], ["x"]),
        *before,
        helper.make_node(
            op, [before[-1].output[0] if before else "x", *names[1:]], ["result"], **attributes
        ),
    ]
    graph = helper.make_graph(
        nodes,
        op,
        [helper.make_tensor_value_info("one", onnx.TensorProto.FLOAT, [1])],
        [helper.make_tensor_value_info("result", onnx.TensorProto.FLOAT, None)],
        [numpy_helper.from_array(a, name) for name, a in zip(names, inputs, strict=True) if name],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


ONE = np.ones(1, np.float32)


def assert_matches(model, inputs, function, varied=(0,)):
    """The loss against a random target, and its gradients, are those of `function` in PyTorch."""
    tensors = [None if a is None else torch.from_numpy(a) for a in inputs]
    tensors = [t.double() if t is not None and t.is_floating_point() else t for t in tensors]
    for i in varied:
        tensors[i].requires_grad_()
    result = function(*tensors)
    target = normal(*result.shape, seed=9)
    loss = F.mse_loss(result, torch.from_numpy(target).double())
    loss.backward()
    trainer = onnxtrain.Trainer(model, loss="mse", trainable=[f"in{i}" for i in varied])
    assert trainer.eval_step(ONE, target) == pytest.approx(loss.item(), rel=1e-5)
    gradients = trainer.gradients(ONE, target)
    for i in varied:
        expected = tensors[i].grad.numpy()
        error = np.linalg.norm(gradients[f"in{i}"] - expected)
        assert error <= 1e-5 * np.linalg.norm(expected), f"input {i}"


def check(op, inputs, function, varied=(0,), **attributes):
    assert_matches(model_of(op, inputs, **attributes), inputs, function, varied)


def assert_gives(model, expected):
    trainer = onnxtrain.Trainer(model, loss="mse", trainable="in0")
    assert trainer.eval_step(ONE, expected) < 1e-10


def check_with_onnxruntime(op, inputs, **attributes):
    model = model_of(op, inputs, **attributes)
    assert_gives(model, run_in_onnxruntime(model, ONE))


def floats(*values):
    return np.array(values, np.float32)


def ints(*values):
    return np.array(values, np.int64)


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize(("groups", "outputs"), [(1, 5), (2, 3), (6, 1)])
def test_conv_transpose(rank, groups, outputs):
    inputs = [normal(2, 6, *[4] * rank), normal(6, outputs, *[3] * rank), normal(groups * outputs)]
    function = getattr(F, f"conv_transpose{rank}d")
    check(
        "ConvTranspose",
        inputs,
        lambda x, w, b: function(x, w, b, 3, 1, 2, groups, 2),
        (0, 1, 2),
        strides=[3] * rank,
        pads=[1] * 2 * rank,
        output_padding=[2] * rank,
        dilations=[2] * rank,
        group=groups,
    )


@pytest.mark.parametrize(
    "attributes",
    [
        {"auto_pad": "SAME_UPPER"},
        {"auto_pad": "SAME_LOWER"},
        {"auto_pad": "VALID"},
        {"output_shape": [8, 8]},
        {"output_shape": [10, 11]},
        {"pads": [0, 2, 1, 0]},
    ],
    ids=str,
)
def test_conv_transpose_padding(attributes):
    inputs = [normal(1, 2, 4, 5), normal(2, 3, 3, 3)]
    check_with_onnxruntime("ConvTranspose", inputs, strides=[2, 2], **attributes)


@pytest.mark.parametrize("multiplier", [1, 3])
@pytest.mark.parametrize(
    ("shape", "stride"), [((700,), 1), ((1100,), 2), ((9, 30), 2), ((4, 5, 6), 1)]
)
def test_depthwise_conv(multiplier, shape, stride):
    rank = len(shape)
    inputs = [
        normal(2, 21, *shape),
        normal(21 * multiplier, 1, *[5] * rank),
        normal(21 * multiplier),
    ]
    check(
        "Conv",
        inputs,
        lambda x, w, b: getattr(F, f"conv{rank}d")(x, w, b, stride, 2, 1, 21),
        (0, 1, 2),
        strides=[stride] * rank,
        pads=[2] * 2 * rank,
        group=21,
    )


@pytest.mark.parametrize(
    ("inputs", "outputs", "groups"), [(3, 40, 1), (40, 3, 1), (4, 4, 5), (2, 3, 4), (19, 27, 2)]
)
@pytest.mark.parametrize(
    ("shape", "stride"), [((700,), 1), ((2, 1100), 2), ((31, 30), 3), ((4, 5, 6), 1)]
)
def test_conv_with_few_channels(inputs, outputs, groups, shape, stride):
    rank = len(shape)
    weights = normal(outputs * groups, inputs, *[3] * rank)
    check(
        "Conv",
        [normal(2, inputs * groups, *shape), weights, normal(outputs * groups)],
        lambda x, w, b: getattr(F, f"conv{rank}d")(x, w, b, stride, 3, 2, groups),
        (0, 1, 2),
        strides=[stride] * rank,
        pads=[3] * 2 * rank,
        dilations=[2] * rank,
        group=groups,
    )


def deform_conv(x, weights, offsets, bias, mask):
    """For the window of the test below, with one `grid_sample` for each tap."""
    rows, columns = torch.meshgrid(torch.arange(4) * 2 - 1, torch.arange(6), indexing="ij")
    offsets, mask = offsets.reshape(-1, 3, 2, 2, 4, 6), mask.reshape(-1, 3, 2, 1, 4, 6)
    images = x.reshape(len(mask), -1, 8, 8)
    result = bias[:, None, None]
    for i, j in np.ndindex(3, 2):
        places = columns + j * 2 + offsets[:, i, j, 1], rows + i + offsets[:, i, j, 0]
        grid = (torch.stack(places, -1) + 0.5) / 4 - 1
        taps = F.grid_sample(images, grid, align_corners=False) * mask[:, i, j]
        kernel = weights[:, :, i, j, None, None]
        result = result + F.conv2d(taps.reshape(2, 6, 4, 6), kernel, groups=6 // kernel.shape[1])
    return result


@pytest.mark.parametrize(("groups", "offset_groups", "spread"), [(1, 1, 0), (1, 1, 2), (2, 3, 1)])
def test_deform_conv(groups, offset_groups, spread):
    offsets = normal(2, offset_groups * 12, 4, 6) * spread
    mask = normal(2, offset_groups * 6, 4, 6)
    inputs = [normal(2, 6, 8, 8), normal(4, 6 // groups, 3, 2), offsets, normal(4), mask]
    check(
        "DeformConv",
        inputs,
        deform_conv,
        range(5),
        strides=[2, 1],
        pads=[1, 0, 1, 0],
        dilations=[1, 2],
        group=groups,
        offset_group=offset_groups,
    )


def test_col2im():
    check(
        "Col2Im",
        [normal(2, 3 * 6, 24), ints(7, 8), ints(3, 2)],
        lambda x, *_: F.fold(x, (7, 8), (3, 2), (1, 2), (1, 0), (2, 1)),
        strides=[2, 1],
        pads=[1, 0, 1, 0],
        dilations=[1, 2],
    )


@pytest.mark.parametrize("p", [1, 2, 3])
def test_lp_pools(p):
    x = [normal(2, 3, 7, 8)]
    window = {"kernel_shape": [3, 2], "strides": [2, 2]}
    check("LpPool", x, lambda x: F.lp_pool2d(x.abs(), p, (3, 2), 2), p=p, **window)
    check("GlobalLpPool", x, lambda x: x.norm(p, (2, 3), keepdim=True), p=p)


def test_a_norm_of_zero_has_a_finite_gradient():
    x = normal(2, 3, 4, 4)
    x[0] = 0
    check("GlobalLpPool", [x], lambda x: x.norm(2, (2, 3), keepdim=True))


@pytest.mark.parametrize("padding", [0, 1])
@pytest.mark.parametrize("ceil_mode", [False, True])
@pytest.mark.parametrize("count_include_pad", [False, True])
def test_average_pool(padding, ceil_mode, count_include_pad):
    check(
        "AveragePool",
        [normal(2, 11, 8, 23)],
        lambda x: F.avg_pool2d(x, 3, 2, padding, ceil_mode, count_include_pad),
        kernel_shape=[3, 3],
        strides=[2, 2],
        pads=[padding] * 4,
        ceil_mode=int(ceil_mode),
        count_include_pad=int(count_include_pad),
    )


@pytest.mark.parametrize("storage_order", [0, 1])
def test_max_pool_indices(storage_order):
    pool = helper.make_node(
        "MaxPool", ["x"], ["y", "indices"], kernel_shape=[2, 3, 2], storage_order=storage_order
    )
    gate = helper.make_node("Cast", ["indices"], ["places"], to=onnx.TensorProto.FLOAT)
    model = model_of("Add", [normal(2, 3, 4, 5, 6)], before=[pool, gate])
    model.graph.node[-1].input.append("y")
    assert_gives(model, run_in_onnxruntime(model, ONE))


def test_max_unpool_does_not_add_up_overlapping_windows():
    pooled, places = F.max_pool2d(torch.from_numpy(normal(2, 3, 7, 7)), 3, 2, return_indices=True)
    planes = np.arange(6).reshape(2, 3, 1, 1)
    check(
        "MaxUnpool",
        [pooled.numpy(), places.numpy() + planes * 49],
        lambda x, _: F.max_unpool2d(x, places, 3, 2),
        kernel_shape=[3, 3],
        strides=[2, 2],
    )


@pytest.mark.parametrize("size", [(11, 17), (3, 4), (1, 20)])
@pytest.mark.parametrize(
    ("options", "attributes"),
    [
        (
            {"mode": "nearest"},
            {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"},
        ),
        ({"mode": "nearest-exact"}, {"nearest_mode": "round_prefer_ceil"}),
        ({"mode": "bilinear"}, {"mode": "linear"}),
        ({"mode": "bicubic"}, {"mode": "cubic"}),
        (
            {"mode": "bilinear", "align_corners": True},
            {"mode": "linear", "coordinate_transformation_mode": "align_corners"},
        ),
        (
            {"mode": "bilinear", "antialias": True},
            {"mode": "linear", "antialias": 1, "exclude_outside": 1},
        ),
        (
            {"mode": "bicubic", "antialias": True},
            {"mode": "cubic", "antialias": 1, "exclude_outside": 1, "cubic_coeff_a": -0.5},
        ),
    ],
    ids=lambda value: "-".join(map(str, value.values())),
)
def test_resize(size, options, attributes):
    inputs = [normal(2, 13, 7, 9), None, None, ints(2, 13, *size)]
    check("Resize", inputs, lambda x, *_: F.interpolate(x, size, **options), **attributes)


@pytest.mark.parametrize(
    ("op", "opset"), [("Upsample", 7), ("Upsample", 9), ("Resize", 10), ("Resize", 13)]
)
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resize_by_scales_in_each_opset(op, opset, mode):
    x = normal(1, 2, 10, 10)
    scales = floats(1, 1, 2.5, 0.7 if op == "Resize" else 1.1)
    if opset == 7:
        check_with_onnxruntime(op, [x], opset=opset, mode=mode, scales=scales.tolist())
    else:
        check_with_onnxruntime(op, [x, *[None] * (opset > 10), scales], opset=opset, mode=mode)


@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("align", [False, True])
@pytest.mark.parametrize("shape", [(5, 6), (3, 4, 5)])
def test_grid_sample(mode, padding, align, shape):
    inputs = [normal(2, 3, *shape), normal(2, *[4] * len(shape), len(shape)) * 1.5]
    attributes = {
        "mode": mode.removeprefix("bi"),
        "padding_mode": padding,
        "align_corners": int(align),
    }
    if mode == "bicubic" and len(shape) == 3:
        # PyTorch lacks this. On a volume of one plane, it is the same as in two dimensions.
        x, grid = normal(2, 3, 1, 5, 6), normal(2, 1, 4, 4, 3) * floats(1, 1, 0)
        flat = lambda x, grid: F.grid_sample(x[:, :, 0], grid[:, 0, ..., :2], mode, padding, align)  # noqa: E731
        check("GridSample", [x, grid], lambda x, grid: flat(x, grid)[:, :, None], **attributes)
        return
    varied = (0,) if mode == "nearest" else (0, 1)
    check(
        "GridSample",
        inputs,
        lambda x, grid: F.grid_sample(x, grid, mode, padding, align),
        varied,
        **attributes,
    )


@pytest.mark.parametrize("align", [False, True])
@pytest.mark.parametrize("size", [(2, 3, 4, 5), (2, 3, 4, 5, 6)])
def test_affine_grid(align, size):
    inputs = [normal(2, len(size) - 2, len(size) - 1), ints(*size)]
    check(
        "AffineGrid",
        inputs,
        lambda theta, _: F.affine_grid(theta, size, align),
        align_corners=int(align),
    )


BOXES = floats(
    [1, 2.2, 3.1, 15, 12.3], [0, -6, -4.5, 9, 30], [1, 7, 7, 7.4, 7.2], [0, 40, 40, 50, 60]
)


@pytest.mark.parametrize("samples", [0, 2])
@pytest.mark.parametrize("aligned", [False, True])
def test_roi_align(samples, aligned):
    inputs = [normal(2, 3, 9, 10), BOXES[:, 1:].copy(), BOXES[:, 0].astype(np.int64)]
    attributes = {
        "opset": 17,
        "output_height": 2,
        "output_width": 3,
        "spatial_scale": 0.5,
        "sampling_ratio": samples,
        "coordinate_transformation_mode": "half_pixel" if aligned else "output_half_pixel",
    }
    # The op is linear, so an image with a channel for each pixel gives its matrix.
    one_hot = np.tile(np.eye(90, dtype=np.float32).reshape(90, 9, 10), (2, 1, 1, 1))
    matrix = run_in_onnxruntime(model_of("RoiAlign", [one_hot, *inputs[1:]], **attributes), ONE)
    matrix = torch.from_numpy(matrix).double()
    check(
        "RoiAlign",
        inputs,
        lambda x, _, owners: torch.einsum("rphw,rcp->rchw", matrix, x[owners].flatten(2)),
        **attributes,
    )
    check_with_onnxruntime("RoiAlign", inputs, mode="max", **attributes)


def test_max_roi_pool():
    inputs = [normal(2, 3, 9, 10), BOXES]
    check_with_onnxruntime("MaxRoiPool", inputs, opset=17, pooled_shape=[2, 3], spatial_scale=0.5)


@pytest.mark.parametrize("wild", [np.nan, np.inf, -np.inf, 1e30, -1e30])
def test_wild_places_read_nothing_outside_the_image(wild):
    x = normal(1, 2, 4, 4)
    grid = np.full((1, 2, 2, 2), wild, np.float32)
    for padding in ("zeros", "border", "reflection"):
        model = model_of("GridSample", [x, grid], mode="nearest", padding_mode=padding)
        loss = onnxtrain.Trainer(model, loss="l1", trainable="in0").eval_step(
            ONE, np.zeros((1, 2, 2, 2), np.float32)
        )
        assert loss <= np.abs(x).max()
    for box in ([0, 0, wild, wild], [wild, wild, 2, 2]):
        model = model_of("RoiAlign", [x, floats(box), ints(0)])
        loss = onnxtrain.Trainer(model, loss="l1", trainable="in0").eval_step(
            ONE, np.zeros((1, 2, 1, 1), np.float32)
        )
        assert loss <= np.abs(x).max()


def test_blocks():
    check(
        "DepthToSpace",
        [normal(2, 18, 4, 5)],
        lambda x: F.pixel_shuffle(x, 3),
        blocksize=3,
        mode="CRD",
    )
    check_with_onnxruntime("DepthToSpace", [normal(2, 18, 4, 5)], blocksize=3)
    check_with_onnxruntime("SpaceToDepth", [normal(2, 3, 4, 6)], blocksize=2)


@pytest.mark.parametrize("shape", [(2, 12, 9), (1, 12, 40, 50), (3, 12, 2, 3, 4)])
def test_instance_and_group_norm(shape):
    inputs = [normal(*shape) + 5, normal(12), normal(12, seed=1)]
    check(
        "InstanceNormalization",
        inputs,
        lambda x, w, b: F.instance_norm(x, None, None, w, b),
        (0, 1, 2),
    )
    check(
        "GroupNormalization",
        inputs,
        lambda x, w, b: F.group_norm(x, 3, w, b),
        (0, 1, 2),
        num_groups=3,
    )


def test_group_norm_of_opset_18_has_a_scale_for_each_group():
    check(
        "GroupNormalization",
        [normal(2, 12, 5), normal(3), normal(3, seed=1)],
        lambda x, w, b: F.group_norm(x, 3, w.repeat_interleave(4), b.repeat_interleave(4)),
        (0, 1, 2),
        num_groups=3,
        opset=18,
    )


@pytest.mark.parametrize("groups", [3, 5])
def test_instance_norm_of_a_reshaped_image(groups):
    shape = helper.make_node("Constant", [], ["shape"], value_ints=[0, groups, -1])
    reshape = helper.make_node("Reshape", ["x", "shape"], ["grouped"])
    check(
        "InstanceNormalization",
        [normal(2, 12, 5, 4), normal(groups), normal(groups, seed=1)],
        lambda x, w, b: F.instance_norm(x.reshape(2, groups, -1), None, None, w, b),
        (0, 1, 2),
        before=[shape, reshape],
    )


@pytest.mark.parametrize(
    ("op", "opset"), [("RMSNormalization", 23), ("SimplifiedLayerNormalization", 17)]
)
@pytest.mark.parametrize("axis", [-1, 1])
def test_rms_norm(op, opset, axis):
    x = normal(3, 4, 21)
    inputs = [x, normal(*x.shape[axis:])]
    check(
        op,
        inputs,
        lambda x, w: F.rms_norm(x, w.shape, w, 0.01),
        (0, 1),
        opset=opset,
        axis=axis,
        epsilon=0.01,
    )


def test_other_norms():
    x = [normal(2, 7, 4, 5)]
    for p in (1, 2):
        check("LpNormalization", x, lambda x, p=p: F.normalize(x, p, 1), p=p, axis=1)
    for size in (3, 99):
        check(
            "LRN",
            x,
            lambda x, n=size: F.local_response_norm(x, n, 0.5, 0.6, 2),
            size=size,
            alpha=0.5,
            beta=0.6,
            bias=2.0,
        )
    check(
        "MeanVarianceNormalization",
        x,
        lambda x: F.batch_norm(x, None, None, training=True, eps=1e-30),
    )


def test_batch_norm_with_statistics_for_each_pixel():
    inputs = [normal(4, 2, 3), *(np.abs(normal(2, 3, seed=seed)) for seed in range(4))]
    check_with_onnxruntime("BatchNormalization", inputs, opset=7, spatial=0)
    model = model_of("BatchNormalization", inputs, opset=7, spatial=0)
    trainer = onnxtrain.Trainer(model, loss="mse")
    trainer.train_step(ONE, inputs[0])
    expected = 0.9 * inputs[3] + 0.1 * inputs[0].mean(0)
    np.testing.assert_allclose(trainer.statistics()["in3"], expected, rtol=1e-5)


class Decoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.down = torch.nn.Conv2d(3, 8, 3, 2, 1)
        self.norm = torch.nn.GroupNorm(2, 8)
        self.up = torch.nn.ConvTranspose2d(8, 12, 3, 2, 1, groups=2)

    def forward(self, x):
        y = F.interpolate(
            F.avg_pool2d(self.norm(self.down(x)), 2, ceil_mode=True), scale_factor=1.5
        )
        y = F.pixel_shuffle(self.up(y), 2)
        return x + F.interpolate(y, x.shape[2:], mode="bilinear")


def test_one_trainer_takes_images_of_any_size(tmp_path):
    torch.manual_seed(0)
    module = Decoder()
    axes = {"x": {0: "batch", 2: "height", 3: "width"}}
    path = models.export(module, [torch.randn(2, 3, 16, 16)], tmp_path / "model.onnx", axes)
    trainer = onnxtrain.Trainer(path, loss="mse")
    for shape in [(2, 3, 16, 16), (3, 3, 32, 24), (1, 3, 13, 18), (2, 3, 21, 9)]:
        batch = torch.randn(shape), torch.randn(shape)
        assert_gradients_match(trainer.gradients(*batch), module, F.mse_loss, batch)


IMAGE = normal(1, 4, 6, 6)


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "message"),
    [
        ("Resize", [None, floats(1, 1, 0, 2)], {}, "the scale of axis 2 is 0"),
        ("Resize", [None, floats(1, 2)], {}, "needs either 4 scales or 4 sizes"),
        ("Resize", [None, floats(2, 2)], {"axes": [2, -2]}, "listed twice"),
        ("Resize", [None, None, ints(1, 4, -3, 2)], {}, "cannot have size -3"),
        ("Resize", [None, floats(1, 1, 2, 2)], {"mode": "area"}, "must be one of nearest"),
        ("ConvTranspose", [normal(3, 2, 2, 2)], {}, "take 3 channels"),
        ("ConvTranspose", [normal(4, 2, 2, 2)], {"group": 0}, "group is 0"),
        ("ConvTranspose", [normal(4, 2, 2, 2)], {"pads": [9] * 4}, "leaves nothing"),
        ("GridSample", [normal(1, 2, 2, 3)], {}, "does not fit"),
        ("RoiAlign", [floats([0, 0, 1, 1]), ints(1)], {}, "a box's image 1"),
        ("MaxRoiPool", [floats([0, 0, 0, 1, 1])], {"pooled_shape": [0, 1]}, "positive height"),
        ("DepthToSpace", [], {"blocksize": 0}, "blocksize is 0"),
        ("SpaceToDepth", [], {"blocksize": 4}, "do not divide"),
        ("GroupNormalization", [normal(4), normal(4)], {"num_groups": 0}, "0 groups"),
        ("LpPool", [], {"kernel_shape": [2, 2], "p": 0}, "p is 0"),
        ("MaxUnpool", [np.full(IMAGE.shape, 9999)], {"kernel_shape": [2, 2]}, "index 9999"),
        ("LRN", [], {"size": 0}, "size is 0"),
    ],
)
def test_bad_settings_are_named(op, inputs, attributes, message):
    model = model_of(op, [IMAGE, *inputs], **attributes)
    target = normal(1, 4, 1, 1)
    with pytest.raises(onnxtrain.Error, match=message):
        onnxtrain.Trainer(model, loss="mse", trainable="in0").eval_step(ONE, target)
