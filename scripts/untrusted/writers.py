"""Writes model files with no framework, since none would write these. Every model takes one f32 vector, `x`."""

import io
import json
import struct
import zipfile
from collections.abc import Iterable, Sequence
from typing import Any


def varint(value: int) -> bytes:
    value &= (1 << 64) - 1
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + varint(value >> 7)


def field(number: int, *values: int | str | bytes) -> bytes:
    """A protobuf field, once for each value."""
    parts = []
    for value in values:
        if isinstance(value, int):
            parts += [varint(number << 3), varint(value)]
        else:
            content = value.encode() if isinstance(value, str) else value
            parts += [varint(number << 3 | 2), varint(len(content)), content]
    return b"".join(parts)


def onnx_node(op: str, inputs: Sequence[str], outputs: Sequence[str], **attributes: int | bytes | list[int]) -> bytes:
    """An attribute in bytes is a graph."""
    node = field(1, *inputs) + field(2, *outputs) + field(4, op)
    for name, value in attributes.items():
        if isinstance(value, list):
            node += field(5, field(1, name) + field(8, *value) + field(20, 7))
        else:
            node += field(5, field(1, name) + field(3 if isinstance(value, int) else 6, value))
    return node


def onnx_ints(name: str, *values: int) -> bytes:
    return onnx_node("Constant", [], [name], value_ints=list(values))


def onnx_graph(nodes: Iterable[bytes], inputs: Sequence[str] = ("x",), outputs: Sequence[str] = ("y",)) -> bytes:
    ends = field(11, *(field(1, name) for name in inputs)) + field(12, *(field(1, name) for name in outputs))
    return field(1, *nodes) + ends


def onnx_function(name: str, nodes: Iterable[bytes]) -> bytes:
    return field(25, field(1, name) + field(4, "x") + field(5, "y") + field(7, *nodes))


def onnx(graph: bytes, functions: Iterable[bytes] = ()) -> bytes:
    return field(1, 8) + field(8, field(2, 17)) + field(7, graph) + b"".join(functions)


def tf_node(name: str, op: str, inputs: Sequence[str] = (), **attributes: bytes) -> bytes:
    entries = (field(1, key) + field(2, value) for key, value in attributes.items())
    return field(1, name) + field(2, op) + field(3, *inputs) + field(5, *entries)


TF_FLOAT = field(6, 1)


def tf_ints(name: str, shape: Sequence[int], *values: int) -> bytes:
    """The last value repeats to fill the shape."""
    tensor = field(1, 3) + field(2, field(2, *(field(1, size) for size in shape))) + field(7, *values)
    return tf_node(name, "Const", value=field(8, tensor))


def tf_callee(name: str) -> bytes:
    return field(10, field(1, name))


def tf_function(name: str, nodes: Iterable[bytes], result: str) -> bytes:
    signature = field(1, name) + field(2, field(1, "x")) + field(3, field(1, "y"))
    return field(1, signature) + field(3, *nodes) + field(4, field(1, "y") + field(2, result))


def graph_def(nodes: Iterable[bytes], functions: Iterable[bytes] = ()) -> bytes:
    return field(1, tf_node("x", "Placeholder", dtype=TF_FLOAT), *nodes) + field(2, field(1, *functions))


def saved_model(graph: bytes) -> bytes:
    return field(1, 1) + field(2, field(1, field(4, "serve")) + field(2, graph))


def text_graph(nodes: Iterable[str]) -> bytes:
    placeholder = 'node { name: "x" op: "Placeholder" attr { key: "dtype" value { type: DT_FLOAT } } }\n'
    return (placeholder + "".join(nodes)).encode()


def zipped(members: dict[str, bytes], compress: bool = False) -> bytes:
    file = io.BytesIO()
    with zipfile.ZipFile(
        file, "w", zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED, compresslevel=1
    ) as zipper:
        for name, content in members.items():
            zipper.writestr(f"model/{name}", content)
    return file.getvalue()


def pickled_text(text: str) -> bytes:
    return b"X" + struct.pack("<I", len(text)) + text.encode()


def pickled_tensor(sizes: Sequence[int], strides: Sequence[int], key: str = "0", offset: int = 0) -> bytes:
    """A view of the storage `data/KEY`."""
    storage = b"(" + pickled_text("storage") + b"ctorch\nFloatStorage\n" + pickled_text(key) + b"tQ"
    tuples = (b"(" + b"".join(b"\x8a\x08" + struct.pack("<q", n) for n in row) + b"t" for row in (sizes, strides))
    start = b"J" + struct.pack("<i", offset)
    return b"ctorch._utils\n_rebuild_tensor_v2\n(" + storage + start + b"".join(tuples) + b"tR"


def torchscript_members(body: str, attributes: bytes = b"", definitions: str = "") -> dict[str, bytes]:
    """`attributes` are the module's names and values, pickled."""
    forward = "class M(Module):\n  def forward(self, x: Tensor):\n    " + body.replace("\n", "\n    ")
    return {
        "data.pkl": b"\x80\x02c__torch__\nM\n)\x81}(" + attributes + b"ub.",
        "constants.pkl": b").",
        "code/__torch__.py": f"{forward}\n{definitions}".encode(),
        "version": b"3",
        "data/0": bytes(64),
    }


def torchscript(body: str, attributes: bytes = b"", definitions: str = "") -> bytes:
    return zipped(torchscript_members(body, attributes, definitions))


def tensor(name: str) -> dict[str, Any]:
    return {"as_tensor": {"name": name}}


def export_node(op: str, arguments: Sequence[dict[str, Any]], output: str) -> dict[str, Any]:
    inputs = [{"name": "", "arg": argument} for argument in arguments]
    return {"target": f"torch.ops.aten.{op}", "inputs": inputs, "outputs": [tensor(output)], "metadata": {}}


def nesting(kind: str | None, children: Sequence[Any] = (), context: str | None = None) -> dict[str, Any]:
    return {"type": kind and f"builtins.{kind}", "context": context, "children_spec": children}


def exported(nodes: Sequence[dict[str, Any]], guards: Sequence[str] = (), result: Any = None) -> bytes:
    declared = {"x": {"dtype": 7, "sizes": [{"as_expr": {"expr_str": "Symbol('s0')"}}]}}
    graph = {"inputs": [tensor("x")], "outputs": [tensor("y")], "tensor_values": declared, "sym_int_values": {}}
    arguments = nesting("tuple", [nesting("tuple", [nesting(None)]), nesting("dict", [], "[]")])
    call = {"in_spec": json.dumps([1, arguments]), "out_spec": json.dumps([1, result or nesting(None)])}
    module = {
        "graph": graph | {"nodes": nodes},
        "signature": {"input_specs": [{"user_input": 0}], "output_specs": [{"user_output": 0}]},
        "module_call_graph": [{"signature": call}],
    }
    program = {"graph_module": module, "schema_version": {"major": 8}, "range_constraints": {}, "guards_code": guards}
    return export_archive(json.dumps(program).encode())


def export_archive(program: bytes) -> bytes:
    configs = {f"data/{kind}/model_{kind}_config.json": b'{"config": {}}' for kind in ("weights", "constants")}
    return zipped({"archive_format": b"pt2", "models/model.json": program, **configs})
