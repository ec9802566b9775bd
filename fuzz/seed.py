"""Fills `fuzz/corpus` from the committed fixtures, and from ONNX's own tests if `scripts/test.sh` has written them.

A fixture holds many operators, and a mutation reaches one. So each result is also cut out as a model of its own, which
runs a hundred times as fast.
"""

import ast
import copy
import hashlib
import io
import json
import struct
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
FIXTURES = ROOT / "crates/lowtide-import/tests/fixtures"
MAX_BYTES = 24_000
PACKING = {"bool": "B", "u8": "B", "i8": "b", "u16": "H", "i16": "h", "u32": "I", "i32": "i", "i64": "q"}
PACKING |= {"f16": "e", "bf16": "H", "f32": "f", "f64": "d"}

Members = dict[str, bytes]


def save(target: str, content: bytes, limit: int = MAX_BYTES) -> None:
    folder = ROOT / "fuzz/corpus" / target
    folder.mkdir(parents=True, exist_ok=True)
    if len(content) <= limit:
        (folder / hashlib.sha1(content).hexdigest()).write_bytes(content)


def save_case(target: str, call: dict[str, Any], members: Members, limit: int = MAX_BYTES) -> None:
    """The form is that of `src/case.rs`."""
    parts = {"call": json.dumps(call).encode(), **members}
    save(target, b"".join(b"\n=====%s\n%s" % (name.encode(), content) for name, content in parts.items()), limit)


def with_values(value: Any, elements: bytes) -> Any:
    """Only a small tensor keeps its elements, since it may be a shape."""
    if isinstance(value, list):
        return [with_values(item, elements) for item in value]
    if not isinstance(value, dict):
        return value
    if "shape" not in value:
        return {key: with_values(item, elements) for key, item in value.items()}
    tensor, count = {"dtype": value["dtype"], "shape": value["shape"]}, count_of(value["shape"])
    if count <= 16 and value["dtype"] in PACKING:
        values = struct.unpack_from(f"<{count}{PACKING[value['dtype']]}", elements, value["offset"])
        tensor["values"] = [round(number, 3) if abs(number) < float("inf") else None for number in values]
    return tensor


def count_of(shape: list[int]) -> int:
    return shape[0] * count_of(shape[1:]) if shape else 1


def unzipped(path: Path) -> Members:
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if "inputs" not in name and not name.endswith("debug_pkl")]
        return {name.split("/", 1)[1]: archive.read(name) for name in names}


def torchscript_results(members: Members) -> Iterator[Members]:
    """For a `forward` that fills a dict, the statements that each value needs."""
    for name in filter(lambda name: name.endswith(".py"), members):
        module = ast.parse(members[name])
        for function in (node for node in ast.walk(module) if isinstance(node, ast.FunctionDef)):
            body = function.body
            values = [value for node in ast.walk(function) if isinstance(node, ast.Dict) for value in node.values]
            for value in values if function.name == "forward" else []:
                function.body = [ast.Return(value)]
                needed = names_in(value)
                for statement in reversed(body):
                    if isinstance(statement, ast.Assign) and names_in(statement.targets[0]) & needed:
                        function.body.insert(0, statement)
                        needed |= names_in(statement.value)
                yield members | {name: ast.unparse(module).encode()}
            function.body = body


def names_in(node: ast.AST) -> set[str]:
    return {name.id for name in ast.walk(node) if isinstance(name, ast.Name)}


def strings_in(value: Any) -> set[str]:
    if isinstance(value, dict | list):
        return set().union(*map(strings_in, value.values() if isinstance(value, dict) else value))
    return {value} if isinstance(value, str) else set()


def exported_results(members: Members) -> Iterator[Members]:
    whole = json.loads(members["models/model.json"])
    graph = whole["graph_module"]["graph"]
    inputs = strings_in(graph["inputs"])
    graph["tensor_values"] = {name: meta for name, meta in graph["tensor_values"].items() if name in inputs}
    for node in graph["nodes"]:
        node["metadata"] = {}
    nodes, outputs = graph.pop("nodes"), graph.pop("outputs")
    for output in outputs:
        program, needed, kept = copy.deepcopy(whole), strings_in(output), list[Any]()
        for node in reversed(nodes):
            if strings_in(node["outputs"]) & needed:
                kept.insert(0, {key: node[key] for key in ("target", "inputs", "outputs", "metadata")})
                needed |= strings_in([argument["arg"] for argument in node["inputs"]])
        module = program["graph_module"]
        module["graph"] |= {"nodes": kept, "outputs": [output]}
        module["signature"]["output_specs"] = [{"user_output": 0}]
        module["module_call_graph"] = module["module_call_graph"][:1]
        module["module_call_graph"][0]["signature"]["out_spec"] = '[1,{"type":null,"context":null,"children_spec":[]}]'
        yield members | {"models/model.json": json.dumps(program, separators=(",", ":")).encode()}


def seed_torch() -> None:
    for path in (FIXTURES / "torch").glob("*.calls"):
        header, elements = zlib.decompress(path.read_bytes()).split(b"\0", 1)
        for call in {(call["file"], call["entry"]): call for call in json.loads(header)}.values():
            members, is_export = unzipped(path.parent / call["file"]), call["file"].endswith(".pt2")
            call = {"entry": call["entry"], "arguments": with_values(call["arguments"], elements)}
            for case in [members, *(exported_results if is_export else torchscript_results)(members)]:
                save_case("torch_export" if is_export else "torchscript", call, case)


def varint(data: bytes, at: int) -> tuple[int, int]:
    end = next(end for end in range(at, len(data)) if data[end] < 0x80) + 1
    return sum((byte & 0x7F) << 7 * place for place, byte in enumerate(data[at:end])), end


def fields(data: bytes) -> Iterator[tuple[int, Any, bytes]]:
    """The number, the value and the whole encoding of each field of a protobuf message."""
    at = 0
    while at < len(data):
        start, (tag, at) = at, varint(data, at)
        size, at = varint(data, at) if tag & 7 in (0, 2) else ({1: 8, 5: 4}[tag & 7], at)
        value, at = (size, at) if tag & 7 == 0 else (data[at : at + size], at + size)
        yield tag >> 3, value, data[start:at]


def values(data: bytes, wanted: int) -> list[Any]:
    return [value for number, value, _ in fields(data) if number == wanted]


def delimited(number: int, content: bytes) -> bytes:
    size = [len(content) >> shift & 0x7F | 0x80 for shift in (0, 7, 14)]
    return bytes([number << 3 | 2, *size, 0]) + content


def graph_for(graph: bytes, output: str) -> bytes:
    """The nodes and functions of a GraphDef that one output needs."""
    nodes = {values(node, 1)[0]: node for node in values(graph, 1)}
    pending, kept = [output.encode()], dict[bytes, bytes]()
    while pending:
        name = pending.pop().lstrip(b"^").split(b":")[0]
        if name not in kept:
            kept[name] = delimited(1, nodes[name])
            pending += values(nodes[name], 3)
    cut, library = b"".join(kept.values()), b""
    functions = {values(values(code, 1)[0], 1)[0]: code for part in values(graph, 2) for code in values(part, 1)}
    while called := [name for name in functions if name in cut + library]:
        library += b"".join(delimited(1, functions.pop(name)) for name in called)
    return cut + delimited(2, library) + b"".join(whole for number, _, whole in fields(graph) if number == 4)


def tensorflow_call(path: Path) -> tuple[dict[str, Any], list[str]]:
    """The inputs and the outputs' names of the first call."""
    file, inputs, outputs = io.BytesIO(path.read_bytes()), {}, []
    file.readline()
    while len(words := file.readline().decode().split()) >= 3:
        role, name, dtype, shape = *words[:3], [int(size) for size in words[3:]]
        elements = file.read(count_of(shape) * struct.calcsize(PACKING[dtype]))
        if role == "input":
            inputs[name] = with_values({"dtype": dtype, "shape": shape, "offset": 0}, elements)
        else:
            outputs.append(name)
    return inputs, outputs


TEXT_GRAPH = r"""# A comment
node { name: "x" op: "Placeholder" attr { key: "dtype" value { type: DT_FLOAT } }
  attr { key: "shape" value { shape { dim { size: -1 } dim: [{ size: 2 }] } } } }
node < name: 'c' "d" op: "Const" attr { key: "dtype" value { type: 1 } }
  attr { key: "value" value { tensor { dtype: DT_FLOAT tensor_shape { dim { size: 2 } } %s } } } >
node { name: "y", op: "AddV2"; input: ["x", "cd:0", "^x"] attr { key: "_a" value { list { i: [1, -0x2] b: true } } } }
versions { producer: 27 }
"""


def seed_tensorflow() -> None:
    for path in (FIXTURES / "tensorflow").glob("*.calls"):
        (inputs, outputs), graph, folder = tensorflow_call(path), path.with_suffix(".pb"), path.with_suffix("")
        if folder.is_dir():
            files = {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
            members = {"model" if "saved_model" in name else name: content for name, content in files.items()}
            if "saved_model.pbtxt" in files:
                members["model"] = b" ".join(members["model"].split())
            save_case("tensorflow", {"arguments": inputs}, members, 60_000)
            continue
        for output in outputs:
            cut = graph_for(graph.read_bytes(), output)
            used = {name: tensor for name, tensor in inputs.items() if name.encode() in cut}
            save_case("tensorflow", {"arguments": used, "outputs": [output]}, {"model": cut})
    for elements in ("float_val: [1.5e0f, -inf]", r'tensor_content: "\000\000\x80?\0\0\n@"'):
        call = {"arguments": [{"dtype": "f32", "shape": [3, 2]}]}
        save_case("tensorflow", call, {"model": (TEXT_GRAPH % elements).encode()})


def seed_onnx(folder: Path) -> None:
    elements = (folder / "tensors.bin").read_bytes()
    calls = {case["model"]: case["inputs"] for case in json.loads((folder / "cases.json").read_text())}
    for path in folder.glob("*.onnx"):
        arguments = with_values(calls.get(path.name), elements) or [{"dtype": "f32", "shape": [2, 2]}]
        data = {file.name: file.read_bytes() for file in folder.glob(f"{path.stem}.data")}
        if "endless" not in path.name:
            save_case("onnx", {"arguments": arguments}, {"model": path.read_bytes(), **data}, 6000)


def seed_archives() -> None:
    for path in ROOT.glob("crates/*/tests/fixtures/**/*.pt*"):
        save("archive", path.read_bytes(), 4000)
        if zipfile.is_zipfile(path):
            members, stored = unzipped(path), io.BytesIO()
            with zipfile.ZipFile(stored, "w") as archive:
                for name, content in members.items():
                    archive.writestr(zipfile.ZipInfo(f"a/{name}"), content)
                    # A checksum of zero is not checked, so mutations reach what the archive holds.
                    archive.filelist[-1].CRC = 0
            save("archive", stored.getvalue(), 4000)
            save("archive", members.get("data.pkl", b""), 4000)
    tensor = b"ctorch._utils\n_rebuild_tensor_v2\n((X\x01\0\0\0sctorch\nFloatStorage\nX\x01\0\0\x000tQK\x01%stR"
    for value in (
        b"](NK\x01M\x01\x02J\xff\xff\xff\xff\x8a\x01\x05G\x3f\xf0\0\0\0\0\0\0\x88q\0h\0e",
        b"c__torch__\nE\nK\x01R",
        b"c__torch__\nS\n)\x81K\x01K\x02\x86b",
        b"ctorch.jit._pickle\nbuild_intlist\n]K\x01a\x85R",
        b"ccollections\nOrderedDict\n)RK\x01K\x02s",
        tensor % b"K\x05K\x06\x86K\x01K\x07\x86",
    ):
        attributes = b"X\x01\0\0\0a" + value + b"X\x01\0\0\0b" + tensor % b"(K\x14K\x02t(K\x02K\x01t"
        save("archive", b"\x80\x02c__torch__\nM\n)\x81}(" + attributes + b"ub.")


def seed_inputs() -> None:
    for path in (ROOT / "crates/lowtide-cli/tests/fixtures").iterdir():
        if path.suffix in (".npy", ".npz", ".jpg", ".png"):
            save("inputs", path.read_bytes(), 4000)
    header = b"{'descr': '>i2', 'fortran_order': True, 'shape': (2L, 3L), }\n"
    save("inputs", b"\x93NUMPY\x02\0" + struct.pack("<I", len(header)) + header + bytes(12))
    for text in (
        "ids:0=1x3\N{MULTIPLICATION SIGN}8:int64",
        "torch.Size([1, 3])",
        "1.5 GiB",
        "[[1, 2.5], [3, 4]]",
        "(1,)",
    ):
        save("inputs", text.encode())


def seed_videos() -> None:
    for path in (ROOT / "crates/lowtide/tests/fixtures/feeds").iterdir():
        if path.suffix in (".mp4", ".mkv", ".h264", ".h265", ".rtsp"):
            save("video", path.read_bytes())
    save("video", b"rtsp://ann:s%2Fcret@[::1]:8554/live?token=1&channel=2")


if __name__ == "__main__":
    seed_torch()
    seed_tensorflow()
    seed_archives()
    seed_inputs()
    seed_videos()
    for cases in filter(Path.is_dir, [FIXTURES / "onnx", ROOT / "target/onnx-nodes"]):
        seed_onnx(cases)
