"""Sound models of any size. Each takes about how many operators it should have.

A chain applies one operator after another. A wide model has half of them side by side, all alive together.
"""

from collections.abc import Callable

from .writers import (
    TF_FLOAT,
    export_node,
    exported,
    graph_def,
    onnx,
    onnx_graph,
    onnx_node,
    pickled_text,
    saved_model,
    tensor,
    text_graph,
    tf_node,
    torchscript,
)

# An operator, its operands and its result.
Step = tuple[str, list[str], str]


def chain(count: int) -> list[Step]:
    names = ["x", *(f"v{number}" for number in range(count - 1)), "y"]
    return [("Add", [names[at], "x"], names[at + 1]) for at in range(count)]


def wide(count: int) -> list[Step]:
    """Each value of a chain is needed again on the way back, as in a very deep U-Net."""
    down = chain(count // 2 + 1)[:-1]
    names = [down[-1][2], *(f"u{number}" for number in range(len(down) - 1)), "y"]
    return down + [("Mul", [names[at], step[2]], names[at + 1]) for at, step in enumerate(reversed(down))]


def fan(count: int) -> list[Step]:
    """One operator takes all the others' results."""
    parts = chain(count)[:-1]
    return [*parts, ("Concat", [result for _, _, result in parts], "y")]


def as_onnx(steps: list[Step]) -> bytes:
    attributes = {"Concat": {"axis": 0}}
    return onnx(onnx_graph(onnx_node(op, operands, [to], **attributes.get(op, {})) for op, operands, to in steps))


def as_graph_def(steps: list[Step]) -> bytes:
    return graph_def(tf_node(to, op.replace("Concat", "Pack"), operands, T=TF_FLOAT) for op, operands, to in steps)


def as_text_graph(steps: list[Step]) -> bytes:
    line = 'node {{ name: "{}" op: "{}" input: {} attr {{ key: "T" value {{ type: DT_FLOAT }} }} }}\n'
    return text_graph(line.format(to, op.replace("Concat", "Pack"), operands) for op, operands, to in steps)


def as_torchscript(steps: list[Step]) -> bytes:
    calls = {"Add": "torch.add({})", "Mul": "torch.mul({})", "Concat": "torch.cat([{}])"}
    lines = [f"{to} = {calls[op].format(', '.join(operands))}" for op, operands, to in steps]
    return torchscript("\n".join([*lines, "return y"]))


def as_export(steps: list[Step]) -> bytes:
    return exported(
        [
            export_node("cat", [{"as_tensors": [{"name": name} for name in operands]}], to)
            if op == "Concat"
            else export_node(op.lower(), list(map(tensor, operands)), to)
            for op, operands, to in steps
        ]
    )


def scripted_layers(count: int) -> bytes:
    """A `Sequential` with a branch at each layer, whose results go into a dict."""
    layers = range(count // 4)
    attributes = b"".join(pickled_text(str(layer)) + b"c__torch__\nL\n)\x81}b" for layer in layers)
    line = 'if torch.eq(torch.dim(x), 1):\n  v{0} = (getattr(self, "{0}")).forward(v{1})\ntorch._set_item(d, {0}, v{0})'
    lines = ["d = {}", "vx = x", *(line.format(layer, layer - 1 if layer else "x") for layer in layers)]
    layer = "class L(Module):\n  def forward(self, x: Tensor):\n    return torch.tanh(x)\n"
    return torchscript("\n".join([*lines, f"return d[{layers[-1]}]"]), attributes, layer)


def constant_chain(count: int) -> bytes:
    """Constants are computed and dropped recursively, so this is the test of their depth."""
    lines = ["torch.tanh(torch.ones([100]))", *["torch.neg(torch.cumsum(c, 0))"] * (count // 2)]
    return torchscript("".join(f"c = {line}\n" for line in lines) + "return torch.add(x, torch.sum(c))")


FORMATS: dict[str, Callable[[list[Step]], bytes]] = {
    "torchscript": as_torchscript,
    "export": as_export,
    "onnx": as_onnx,
    "graphdef": as_graph_def,
    "saved-model": lambda steps: saved_model(as_graph_def(steps)),
    "text": as_text_graph,
}


def writer(name: str, shape: Callable[[int], list[Step]]) -> Callable[[int], bytes]:
    return lambda count: FORMATS[name](shape(count))


MODELS = {f"{name}/{shape.__name__}": writer(name, shape) for name in FORMATS for shape in (chain, wide, fan)}
MODELS["torchscript/layers"] = scripted_layers
MODELS["torchscript/constants"] = constant_chain
