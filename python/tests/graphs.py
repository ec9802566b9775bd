"""Writes small ONNX models from `x` to `y`."""

import numpy as np
import onnx
from onnx import helper, numpy_helper


def node(op, inputs, output, **attributes):
    return helper.make_node(op, inputs.split(), [output], **attributes)


def save(folder, nodes, weights, shape):
    ports = [[helper.make_tensor_value_info(name, 1, sizes)] for name, sizes in (("x", shape), ("y", None))]
    stored = [numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items()]
    graph = helper.make_graph(nodes, "graph", *ports, stored)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)]), folder / "model.onnx")
    return folder / "model.onnx"
