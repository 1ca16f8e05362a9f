"""Trains a small CNN on scikit-learn's handwritten digits, with no PyTorch."""

import numpy as np
import onnx
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import onnxtrain

NETWORK = """
<ir_version: 8, opset_import: ["" : 17]>
digits (float[batch, 1, 8, 8] image) => (float[batch, 10] logits) {
    a = Conv<pads = [1, 1, 1, 1]>(image, conv1_weight, conv1_bias)
    b = Relu(a)
    c = Conv<pads = [1, 1, 1, 1]>(b, conv2_weight, conv2_bias)
    d = Relu(c)
    e = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(d)
    f = Flatten(e)
    logits = Gemm<transB = 1>(f, fc_weight, fc_bias)
}
"""


def untrained_model() -> onnx.ModelProto:
    model = onnx.parser.parse_model(NETWORK)
    random = np.random.default_rng(0)
    for layer, shape in {"conv1": (16, 1, 3, 3), "conv2": (32, 16, 3, 3), "fc": (10, 512)}.items():
        weight = random.normal(0, np.sqrt(2 / np.prod(shape[1:])), shape)
        for kind, values in {"weight": weight, "bias": np.zeros(shape[0])}.items():
            tensor = onnx.numpy_helper.from_array(values.astype(np.float32), f"{layer}_{kind}")
            model.graph.initializer.append(tensor)
    return model


def main() -> None:
    digits = load_digits()
    images = digits.images[:, None] / 16
    x, x_test, y, y_test = train_test_split(images, digits.target, random_state=0)

    trainer = onnxtrain.Trainer(untrained_model(), optimizer=onnxtrain.optim.AdamW(lr=3e-3))
    history = trainer.fit((x, y), epochs=10, validation=(x_test, y_test))
    print(f"Accuracy on {len(y_test)} held-out digits: {history[-1]['validation_accuracy']:.1%}")


if __name__ == "__main__":
    main()
