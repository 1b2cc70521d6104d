"""ONNX graphs with random weights that stand in for the published speech tokenizer and speaker encoder."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

Signature = tuple[str, int, list[int | str]]


class Graph:
    """Calling it adds a node, and returns the name of its output. An input that is no name becomes a constant."""

    def __init__(self) -> None:
        self._model = helper.make_model(helper.make_graph([], "graph", [], []), ir_version=8)
        self._model.opset_import[0].version = 16
        self._random = np.random.default_rng(0)

    def __call__(self, operator: str, *inputs: Any, name: str = "", **attributes: Any) -> str:
        names, nodes = [self._name_of(value) for value in inputs], self._model.graph.node
        nodes.append(helper.make_node(operator, names, [output := f"node{len(nodes)}"], name or output, **attributes))
        return output

    def weight(self, *shape: int, inputs: int = 100, mean: float = 0) -> str:
        """Add weights that keep the scale of a sum of so many `inputs`."""
        values = (self._random.random(shape, np.float32) - 0.5) * math.sqrt(12 / inputs) + mean
        stored = self._model.graph.initializer
        stored.append(numpy_helper.from_array(values, f"weight{len(stored)}"))
        return stored[-1].name

    def save(self, path: Path, inputs: list[Signature], output: Signature) -> None:
        self._model.graph.input.extend(helper.make_tensor_value_info(*signature) for signature in inputs)
        self._model.graph.output.append(helper.make_tensor_value_info(*output))
        onnx.save(self._model, path)

    def _name_of(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        array = np.asarray(value)
        return self("Constant", value=numpy_helper.from_array(array.astype("f" if array.dtype.kind == "f" else "q")))


def write_tokenizer(path: Path, width: int = 1280, layers: int = 12, rope_theta: float = 10_000) -> None:
    """Write the published tokenizer's network for one clip, with its node names. The defaults are its sizes."""
    g = Graph()

    def linear(x: str, name: str, inputs: int = width, outputs: int = width, bias: bool = True) -> str:
        x = g("MatMul", x, g.weight(inputs, outputs, inputs=inputs * 4), name=f"{name}/MatMul")
        return g("Add", g.weight(outputs), x, name=f"{name}/Add") if bias else x

    def norm(x: str, name: str) -> str:
        x = g("Sub", x, g("ReduceMean", x, axes=[-1]))
        x = g("Div", x, g("Sqrt", g("Add", g("ReduceMean", g("Pow", x, 2.0), axes=[-1]), 1e-5, name=f"{name}/Add")))
        return g("Add", g("Mul", x, g.weight(width, mean=1), name=f"{name}/Mul"), g.weight(width), name=f"{name}/Add_1")

    def gelu(x: str) -> str:
        return g("Mul", g("Mul", x, g("Add", g("Erf", g("Div", x, math.sqrt(2))), 1.0)), 0.5)

    def swap(x: str) -> str:
        return g("Transpose", x, perm=[0, 2, 1])

    def heads(x: str) -> str:
        return g("Transpose", g("Reshape", x, [0, 0, -1, 64]), perm=[0, 2, 1, 3])

    def rotate(x: str) -> str:
        turned = g("Concat", g("Neg", g("Slice", x, [32], [64], [3])), g("Slice", x, [0], [32], [3]), axis=3)
        return g("Add", g("Mul", x, cos), g("Mul", turned, sin))

    x = "feats"
    for name, inputs in ("/conv1/Conv", 128), ("/conv2/Conv", width):
        weights = g.weight(width, inputs, 3, inputs=inputs), g.weight(width)
        x = gelu(g("Conv", x, *weights, name=name, strides=[2], pads=[1, 1]))
    angles = np.tile(np.outer(np.arange(750), rope_theta ** -(np.arange(32) / 32)), 2)
    cos, sin = (g("Slice", table, [0], g("Shape", x, start=2), [0]) for table in (np.cos(angles), np.sin(angles)))
    x = swap(x)
    for block in (f"/blocks.{number}" for number in range(layers)):
        normal = norm(x, f"{block}/attn_ln")
        query, key, value = (linear(normal, f"{block}/attn/{n}", bias=n != "key") for n in ("query", "key", "value"))
        kernel = g.weight(width, 1, 31)
        memory = swap(g("Conv", swap(value), kernel, name=f"{block}/attn/fsmn_block/Conv", group=width, pads=[15, 15]))
        scores = g("MatMul", rotate(heads(query)), g("Transpose", rotate(heads(key)), perm=[0, 1, 3, 2]))
        mixed = g("MatMul", g("Softmax", g("Div", scores, 8.0), axis=-1), heads(value))
        mixed = linear(g("Reshape", g("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, -1]), f"{block}/attn/out")
        x = g("Add", x, g("Add", mixed, g("Add", memory, value)))
        hidden = gelu(linear(norm(x, f"{block}/mlp_ln"), f"{block}/mlp/mlp.0", outputs=4 * width))
        x = g("Add", x, linear(hidden, f"{block}/mlp/mlp.2", inputs=4 * width))
    digits = g("Add", g("Round", g("Mul", g("Tanh", linear(x, "/quantizer/project_in", outputs=8)), 0.999)), 1.0)
    tokens = g("Cast", g("ReduceSum", g("Mul", digits, 3.0 ** np.arange(8)), [2], keepdims=0), to=TensorProto.INT32)
    inputs = [("feats", TensorProto.FLOAT, [1, 128, "frames"]), ("feats_length", TensorProto.INT32, [1])]
    g.save(path, inputs, (tokens, TensorProto.INT32, [1, "tokens"]))


def write_speaker_encoder(path: Path) -> None:
    """Write the convolutions of CAM++, which are nearly all of its work, without its norms and gates."""
    g = Graph()

    def conv(x: str, inputs: int, outputs: int, *kernel: int, **strides: list[int]) -> str:
        weight = g.weight(outputs, inputs, *kernel, inputs=inputs * math.prod(kernel))
        return g("Relu", g("Conv", x, weight, pads=[size // 2 for size in kernel] * 2, **strides))

    x = conv(g("Unsqueeze", g("Transpose", "input", perm=[0, 2, 1]), [1]), 1, 32, 3, 3)
    for stride in 2, 1, 1, 1, 2, 1, 1, 1, 2:
        x = conv(x, 32, 32, 3, 3, strides=[stride, 1])
    x, width = conv(g("Reshape", x, [1, 320, -1]), 320, 128, 5, strides=[2]), 128
    for layers in 12, 24, 16:
        for _ in range(layers):
            x, width = g("Concat", x, conv(conv(x, width, 128, 1), 128, 32, 3), axis=1), width + 32
        x, width = conv(x, width, width // 2, 1), width // 2
    vector = g("MatMul", g("ReduceMean", x, axes=[2], keepdims=0), g.weight(width, 192))
    g.save(path, [("input", TensorProto.FLOAT, [1, "frames", 80])], (vector, TensorProto.FLOAT, [1, 192]))
