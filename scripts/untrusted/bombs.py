"""Files that pass a limit."""

import json
from collections.abc import Callable
from dataclasses import dataclass

from . import writers as w
from .large import MODELS
from .writers import field, onnx_graph, onnx_ints, onnx_node, tf_callee, tf_function, tf_ints, tf_node, torchscript

MIB = 1 << 20
# Which half of the budget runs out first is not part of the promise.
BUDGET = "limit of (208 MiB|134217728 steps)"
# What a model computes as a weight is bounded by the runtime's memory limit instead.
NO_ROOM = "no room for running"


@dataclass
class Bomb:
    name: str
    # A regular expression for the refusal.
    says: str
    write: Callable[[], bytes]
    # It takes about a second at most without optimisation, so the tests run it.
    is_quick: bool = True


def slow(name: str, says: str, write: Callable[[], bytes]) -> Bomb:
    return Bomb(name, says, write, is_quick=False)


def forever(body: str, before: str = "pass") -> bytes:
    return torchscript(f"{before}\nfor i in range(9223372036854775807):\n  {body}\nreturn x")


def doubling_functions() -> bytes:
    lines = [f"def f{n}(x):\n  return __torch__.f{n + 1}(__torch__.f{n + 1}(x))\n" for n in range(50)]
    return torchscript("return __torch__.f0(x)", definitions="".join(lines) + "def f50(x):\n  return x\n")


def with_attribute(pickled: bytes, body: str = "return self.a") -> bytes:
    return torchscript(body, w.pickled_text("a") + pickled)


def with_members(members: dict[str, bytes], compress: bool = False) -> bytes:
    return w.zipped(w.torchscript_members("return x") | members, compress)


def scattered_views() -> bytes:
    """Each is small enough to be read at once, and lies before the last one in a compressed entry."""
    views = b"".join(w.pickled_tensor([1], [1], offset=offset) for offset in range(30 * MIB - 1, 0, -5000))
    members = w.torchscript_members("return x", w.pickled_text("a") + b"(" + views + b"t")
    return w.zipped(members | {"data/0": bytes(120 * MIB)}, compress=True)


TORCHSCRIPT = [
    Bomb("zip bomb", "claims to hold", lambda: with_members({"data/0": bytes(160 * MIB)}, compress=True)),
    slow("scattered views", "limit on decoding", scattered_views),
    slow("zip entries", BUDGET, lambda: with_members({f"extra/{n}": b"" for n in range(1_000_000)})),
    slow("large pickle", "limit", lambda: with_members({"data.pkl": b"N" * 120 * MIB}, compress=True)),
    slow("pickled tuples", "limit", lambda: with_attribute(b"N" + b"\x85" * 5_000_000)),
    slow("pickled tensors", BUDGET, lambda: with_attribute(b"(" + w.pickled_tensor([2], [1]) * 300_000 + b"t")),
    slow("pickle memo", BUDGET, lambda: with_attribute(b"Nq\0" + b"h\0\x86q\0" * 30)),
    Bomb("deep pickle", "levels deep", lambda: with_attribute(b"N" + b"\x85" * 100_000)),
    Bomb("repeating view", "repeats", lambda: with_attribute(w.pickled_tensor([1 << 20, 1 << 20], [0, 0]))),
    Bomb("view past its data", "reaches outside", lambda: with_attribute(w.pickled_tensor([1 << 30], [1]))),
    Bomb("large code", "bytes of code", lambda: torchscript("#" * 33 * MIB)),
    slow("tokens", BUDGET, lambda: torchscript("return [" + "x," * 15 * MIB + "]")),
    slow("statements", BUDGET, lambda: torchscript("x\n" * 2 * MIB + "return x")),
    slow("nodes", BUDGET, lambda: MODELS["torchscript/chain"](600_000)),
    Bomb("brackets", "levels deep", lambda: torchscript("return " + "torch.neg(" * 10_000 + "x" + ")" * 10_000)),
    Bomb("blocks", "levels deep", lambda: torchscript("".join(" " * n + "if True:\n" for n in range(1000)))),
    Bomb("recursion", "levels deep", lambda: torchscript("return (self).forward(x)")),
    slow("doubling functions", BUDGET, doubling_functions),
    slow("empty loop", BUDGET, lambda: forever("pass")),
    slow("loop of operators", BUDGET, lambda: forever("x = torch.tanh(x)")),
    slow("loop of one operator", BUDGET, lambda: forever("y = torch.layer_norm(x, [4], x, x)")),
    slow("loop of views", BUDGET, lambda: forever("y = torch.view(x, [1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 4])")),
    slow("loop of writes", BUDGET, lambda: forever("x = torch.neg_(torch.view(x, [4]))")),
    slow("loop of splits", BUDGET, lambda: forever("y = torch.unbind(z)", "z = torch.zeros([60000])")),
    slow("loop of constants", BUDGET, lambda: forever("y = torch.pow(y, 3)", "y = torch.arange(64)")),
    slow("loop of tables", BUDGET, lambda: forever("y = torch.arange(i, torch.add(i, 100000))")),
    slow("loop of lists", BUDGET, lambda: forever("torch.append(a, [i])", "a = []")),
    slow("loop of keys", BUDGET, lambda: forever("torch._set_item(a, i, i)", "a = {}")),
    slow("loop of listed tensors", BUDGET, lambda: forever("y = z.tolist()", "z = torch.zeros([1000000, 1])")),
    Bomb("doubling text", BUDGET, lambda: forever("a = torch.add(a, a)", 'a = "text"')),
    slow("doubling list", BUDGET, lambda: forever("torch.extend(a, a)", "a = [1]")),
    Bomb("shape", "larger than any memory", lambda: torchscript("return torch.zeros([4294967296, 4294967296])")),
    Bomb("range", NO_ROOM, lambda: torchscript("return torch.arange(10000000000)")),
    Bomb(
        "folded",
        "limit on folding|" + BUDGET,
        lambda: torchscript("return int(torch.sum(torch.exp(torch.ones([200000000]))))"),
    ),
    Bomb(
        "resize",
        "too large|" + BUDGET,
        lambda: torchscript("return torch.upsample_linear1d(torch.view(x, [1, 1, 4]), [8000000], False)"),
    ),
    Bomb(
        "phases",
        BUDGET,
        lambda: torchscript(
            "return torch.conv_transpose2d(torch.view(x, [1, 1, 2, 2]), torch.ones([1, 1, 1, 1]), None, [4000, 4000])"
        ),
    ),
]


def nested_export() -> bytes:
    start = '{"nodes": [{"inputs": [{"arg": {"as_graph": {"graph": '
    return w.export_archive(('{"graph_module": {"graph": ' + start * 1000).encode())


def long_keys() -> bytes:
    inner = w.nesting("list", [w.nesting(None)] * 10_000)
    return w.exported([], result=w.nesting("dict", [inner], json.dumps(["k" * 500_000])))


NEGATE = w.export_node("neg", [w.tensor("x")], "y")
EXPORT = [
    slow("large program", "limit", lambda: w.export_archive(b" " * 129 * MIB)),
    slow("numbers", BUDGET, lambda: w.export_archive(b'{"guards_code": [' + b'"",' * 30 * MIB)),
    slow("nodes", BUDGET, lambda: MODELS["export/chain"](400_000)),
    slow(
        "ranges",
        BUDGET,
        lambda: w.export_archive(b'{"range_constraints": {' + b"".join(b'"%x":{},' % n for n in range(5_000_000))),
    ),
    Bomb("subgraphs", "recursion limit", nested_export),
    Bomb("long keys", BUDGET, long_keys),
    Bomb("deep guard", "cannot be checked", lambda: w.exported([NEGATE], ["(" * 100_000])),
    Bomb("long guard", BUDGET, lambda: w.exported([NEGATE], ["1+" * 3 * MIB + "1"])),
    Bomb("range", NO_ROOM, lambda: w.exported([w.export_node("arange", [{"as_int": 1 << 40}], "y")])),
]


def onnx_of(*nodes: bytes) -> bytes:
    return w.onnx(onnx_graph(nodes))


def onnx_loop(*nodes: bytes, start: str = "x", before: tuple[bytes, ...] = ()) -> bytes:
    """The body makes `b` from `a`."""
    body = onnx_graph(nodes, ["i", "go", "a"], ["go", "b"])
    return onnx_of(*before, onnx_node("Loop", ["", "", start], ["y"], body=body))


def onnx_calls(depth: int, callee: Callable[[int], str]) -> bytes:
    def twice(name: str) -> list[bytes]:
        return [onnx_node(name, ["x"], ["t"]), onnx_node(name, ["t"], ["y"])]

    functions = [w.onnx_function(f"F{n}", twice(callee(n))) for n in range(depth)]
    return w.onnx(onnx_graph(twice("F0")), functions)


def nested_branches(depth: int) -> bytes:
    leaf = graph = onnx_graph([], [], ["x"])
    for _ in range(depth):
        graph = onnx_graph([onnx_node("If", ["c"], ["y"], then_branch=graph, else_branch=leaf)], [])
    return w.onnx(graph + onnx_graph([onnx_ints("c", 1)], outputs=[]))


def onnx_tensor(content: bytes) -> bytes:
    return w.onnx(onnx_graph([]) + field(5, field(8, "y") + content))


def onnx_shape_from(*nodes: bytes) -> bytes:
    """The nodes make the shape `s` from the 225 million zeros of `z`."""
    zeros = [onnx_ints("n", 15000, 15000), onnx_node("ConstantOfShape", ["n"], ["z"])]
    return onnx_of(*zeros, *nodes, onnx_node("Reshape", ["x", "s"], ["y"]))


ONNX = [
    slow("empty nodes", BUDGET, lambda: w.onnx(field(1, b"") * 20_000_000)),
    slow("empty fields", BUDGET, lambda: w.onnx(field(3, 0) * 100_000_000)),
    slow("inputs", BUDGET, lambda: w.onnx(field(11, b"") * 5_000_000)),
    slow("nodes", BUDGET, lambda: MODELS["onnx/chain"](600_000)),
    slow("listed elements", "needs 8 bytes", lambda: onnx_tensor(field(2, 7) + field(7, bytes(100 * MIB)))),
    slow(
        "listed numbers", BUDGET, lambda: onnx_of(onnx_node("Neg", ["x"], ["y"]) + field(5, field(8, bytes(100 * MIB))))
    ),
    Bomb("declared size", "needs \\d+ bytes", lambda: onnx_tensor(field(1, 1 << 40) + field(2, 1))),
    Bomb("long name", "name is longer", lambda: onnx_of(onnx_node("Neg", ["x" * MIB], ["y"]))),
    Bomb("branches", "nest deeper", lambda: nested_branches(32)),
    Bomb("subgraphs", "nests deeper", lambda: nested_branches(1000)),
    Bomb("recursion", "nest deeper", lambda: onnx_calls(1, lambda _: "F0")),
    slow("doubling functions", "limit", lambda: onnx_calls(30, lambda n: f"F{n + 1}" if n < 29 else "Tanh")),
    slow("loop", "limit", lambda: onnx_loop(onnx_node("Tanh", ["a"], ["b"]))),
    slow(
        "loop of long names",
        BUDGET,
        lambda: onnx_loop(onnx_node("Neg", ["a"], ["t" * 60_000]), onnx_node("Neg", ["t" * 60_000], ["b"])),
    ),
    slow("loop of large operators", "limit of", lambda: onnx_loop(onnx_node("Sum", ["a"] * 10_000, ["b"]))),
    slow("loop of constants", BUDGET, lambda: onnx_loop(onnx_ints("b", *range(100_000)))),
    Bomb(
        "doubling tensor", "larger than any memory", lambda: onnx_loop(onnx_node("Concat", ["a", "a"], ["b"], axis=0))
    ),
    Bomb(
        "range",
        NO_ROOM,
        lambda: onnx_of(onnx_ints("one", 1), onnx_ints("n", 1 << 34), onnx_node("Range", ["one", "n", "one"], ["y"])),
    ),
    Bomb(
        "folded",
        "limit on folding|" + BUDGET,
        lambda: onnx_shape_from(
            onnx_node("Erf", ["z"], ["e"]), onnx_node("ReduceSum", ["e"], ["t"]), onnx_node("Cast", ["t"], ["s"], to=7)
        ),
    ),
]


def tf_calls(depth: int, callee: Callable[[int], str]) -> bytes:
    functions = [
        tf_function(f"F{n}", [tf_node("t", callee(n), ["x"]), tf_node("u", callee(n), ["t"])], "u")
        for n in range(depth)
    ]
    return w.graph_def([tf_node("y", "F0", ["x"])], functions)


def tf_loop(*nodes: bytes) -> bytes:
    functions = [tf_function("go", [tf_ints("c", [], 1)], "c"), tf_function("body", nodes, "b")]
    loop = tf_node("loop", "While", ["x"], cond=tf_callee("go"), body=tf_callee("body"))
    return w.graph_def([loop, tf_node("y", "Identity", ["loop"])], functions)


def list_writes() -> bytes:
    nodes = [tf_ints("any", [], -1), tf_ints("n", [], 65536), tf_ints("first", [], 0)]
    nodes.append(tf_node("l0", "TensorListReserve", ["any", "n"], element_dtype=w.TF_FLOAT))
    nodes += [tf_node(f"l{n + 1}", "TensorListSetItem", [f"l{n}", "first", "x"]) for n in range(2000)]
    return w.graph_def([*nodes, tf_node("y", "TensorListLength", ["l2000"])])


TENSORFLOW = [
    slow("empty nodes", BUDGET, lambda: w.graph_def([]) + field(1, b"") * 20_000_000),
    slow("nodes", BUDGET, lambda: MODELS["graphdef/chain"](600_000)),
    slow("saved nodes", BUDGET, lambda: MODELS["saved-model/chain"](600_000)),
    slow("text nodes", BUDGET, lambda: MODELS["text/chain"](600_000)),
    slow("empty text nodes", BUDGET, lambda: w.text_graph(["node{}" * 50_000_000])),
    slow("comments", BUDGET, lambda: w.text_graph(["#" * 300 * MIB])),
    Bomb("deep text", "nests deeper", lambda: w.text_graph(["a{" * 100_000])),
    Bomb("recursion", "nest deeper", lambda: tf_calls(1, lambda _: "F0")),
    slow("doubling functions", BUDGET, lambda: tf_calls(40, lambda n: f"F{n + 1}" if n < 39 else "Identity")),
    slow("loop", "rounds", lambda: tf_loop(tf_node("b", "Tanh", ["x"]))),
    slow("loop of large operators", "limit of", lambda: tf_loop(tf_node("b", "AddN", ["x"] * 10_000))),
    Bomb("list writes", BUDGET, list_writes),
    Bomb("declared size", "larger than any memory", lambda: w.graph_def([tf_ints("y", [1 << 30, 1 << 30], 1)])),
    Bomb(
        "range",
        "too large for a setting",
        lambda: w.graph_def(
            [
                tf_ints("one", [], 1),
                tf_ints("n", [], 1 << 30),
                tf_node("r", "Range", ["one", "n", "one"]),
                tf_node("y", "Reshape", ["x", "r"]),
            ]
        ),
    ),
    Bomb(
        "folded",
        "limit on folding|" + BUDGET,
        lambda: w.graph_def(
            [
                tf_ints("big", [1 << 28], 1),
                tf_ints("axis", [], 0),
                tf_node("n", "Sum", ["big", "axis"]),
                tf_node("y", "Reshape", ["x", "n"]),
            ]
        ),
    ),
]

FAMILIES = {"torchscript": TORCHSCRIPT, "export": EXPORT, "onnx": ONNX, "tensorflow": TENSORFLOW}
BOMBS = {f"{family}/{bomb.name}": bomb for family, bombs in FAMILIES.items() for bomb in bombs}
