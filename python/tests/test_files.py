"""How model files are read: their checksums, weights that need decoding, and files that change."""

import copy
import hashlib
import multiprocessing
import pickle
import shutil
import struct
import sys
import time
import zipfile

import lowtide
import numpy as np
import pytest
from support import DIGITS, ROOT, assert_same, python

sys.path.append(str(ROOT))
from scripts.untrusted import writers as w
from scripts.untrusted.writers import field, varint

FIXTURES = ROOT / "crates/lowtide-import/tests/fixtures"
SHARD = "variables/variables.data-00000-of-00001"
PICTURE = np.random.default_rng(0).random((1, 3, 16, 16), "f4")
MIB = 1 << 20


def small_integers(*shape, dtype="f4"):
    """Their sums and products are exact in any order."""
    return np.random.default_rng(1).integers(-3, 4, shape).astype(dtype)


def flip(path, offset):
    with path.open("r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 4]))


def damage_entry(path, ending, where=0.5):
    entry = next(entry for entry in zipfile.ZipFile(path).infolist() if entry.filename.endswith(ending))
    name, extra = struct.unpack_from("<HH", path.read_bytes(), entry.header_offset + 26)
    flip(path, entry.header_offset + 30 + name + extra + int(where * (entry.compress_size - 1)))


def rezip(source, target, compression, keep_crcs=True):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w", compression) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
            if not keep_crcs:
                new.getinfo(name).CRC = 0
    return target


def scripted(path, body, compress=False, **weights):
    attributes = b"".join(
        w.pickled_text(name) + w.pickled_tensor(array.shape, [step // 4 for step in array.strides], key=name)
        for name, array in weights.items()
    )
    data = {f"data/{name}": array.tobytes("A") for name, array in weights.items()}
    path.write_bytes(w.zipped(w.torchscript_members(body, attributes) | data, compress))
    return path


def refused(path, words):
    with pytest.raises(lowtide.ModelError) as caught:
        lowtide.load(path, threads=4)
    assert all(word in str(caught.value) for word in [path.name, *words]), caught.value


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize(
    ("model", "entry", "name"),
    [
        (DIGITS, "/data/12", "`features.2.0.weight` (data/12)"),
        (DIGITS, "/data/25", ".bias` (data/25)"),
        (DIGITS, "/data.pkl", "data.pkl"),
        (DIGITS, "/linear.py", "linear.py"),
        (FIXTURES / "torch/residual.frozen.pt", "/constants/0", "CONSTANTS.c0"),
        (FIXTURES / "torch/residual.pt2", "/weight_0", ".weight` (data/weights/weight_0)"),
        (FIXTURES / "torch/residual.pt2", "/model.json", "models/model.json"),
    ],
)
def test_a_damaged_entry_is_refused_by_name(tmp_path, model, entry, name, compression):
    path = rezip(model, tmp_path / "model", compression)
    lowtide.load(path).close()
    damage_entry(path, entry)
    refused(path, ["damaged", name])


def test_a_stored_entry_that_is_never_used_is_verified_too(tmp_path):
    path = rezip(FIXTURES / "torch/residual.pt2", tmp_path / "model", zipfile.ZIP_STORED)
    damage_entry(path, "/sample_inputs/model.pt")
    refused(path, ["sample_inputs/model.pt` fails its checksum"])


@pytest.mark.parametrize("where", [0, 0.4, 1])
def test_a_tensor_that_several_threads_read_is_verified(tmp_path, where):
    weight, x = small_integers(5000, 1024), small_integers(1, 1024)
    path = scripted(tmp_path / "model", "return torch.linear(x, self.weight)", weight=weight)
    assert_same(lowtide.load(path, threads=4)(x), x @ weight.T)
    damage_entry(path, "/data/weight", where)
    refused(path, ["tensor `weight`", "fails its checksum"])


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_an_archive_without_crcs_opens(tmp_path, compression):
    path = rezip(DIGITS, tmp_path / "model", compression, keep_crcs=False)
    assert {entry.CRC for entry in zipfile.ZipFile(path).infolist()} == {0}
    assert_same(lowtide.load(path)(PICTURE), lowtide.load(DIGITS)(PICTURE))


@pytest.mark.parametrize("count", [1, 500])
def test_damage_cannot_change_a_shape_in_a_plan(tmp_path, count):
    path = scripted(tmp_path / "model", "return torch.repeat(x, [int(torch.sum(self.n))])", n=np.ones(count, "f4"))
    assert lowtide.plan(path, (4,)).output_bytes == 16 * count
    damage_entry(path, "/data/n", 0.9)
    with pytest.raises(lowtide.ModelError, match=r"tensor `n` .* fails its checksum"):
        lowtide.plan(path, (4,))


def test_a_damaged_variable_is_refused_by_name(tmp_path):
    folder = shutil.copytree(FIXTURES / "tensorflow/keras_vision", tmp_path / "model")
    flip(folder / SHARD, 300)
    refused(folder, [SHARD, "variable `stem/kernel`", "fails its checksum"])


def with_external_data(folder, first, second, checksum=lambda data, own: hashlib.sha1(data).hexdigest()):
    """It gives x + first + second."""
    data = first.tobytes() + second.tobytes()
    (folder / "weights.bin").write_bytes(data)
    graph = w.onnx_graph([w.onnx_node("Sum", ["x", "a", "b"], ["y"])])
    for name, offset, array in [("a", 0, first), ("b", first.nbytes, second)]:
        entries = {"location": "weights.bin", "offset": str(offset), "checksum": checksum(data, array.tobytes())}
        location = field(13, *(field(1, key) + field(2, value) for key, value in entries.items()))
        graph += field(5, field(1, array.size) + field(2, 1) + field(8, name) + location + field(14, 1))
    (folder / "model.onnx").write_bytes(w.onnx(graph))
    return folder / "model.onnx"


def test_external_data_is_verified_against_its_sha1(tmp_path):
    a, b = small_integers(2, 9000)
    for checksum in (lambda data, own: hashlib.sha1(own).hexdigest(), lambda data, own: "not a digest"):
        assert_same(lowtide.load(with_external_data(tmp_path, a, b, checksum))(a), 2 * a + b)
    path = with_external_data(tmp_path, a, b)
    assert_same(lowtide.load(path)(a), 2 * a + b)
    flip(tmp_path / "weights.bin", 70_000)
    with pytest.raises(lowtide.ModelError, match=r"weights\.bin is damaged"):
        lowtide.load(path)


def wait_until_asleep(model):
    deadline = time.monotonic() + 30
    while any(entry.purpose == "weights" and entry.bytes for entry in model.memory().entries):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_compressed_weights_are_read_in_any_order(tmp_path):
    """`tied` is packed twice, and the other branch's weights are read only after the file's copy has gone."""
    body = """if torch.eq(torch.dim(x), 2):
  y = torch.linear(torch.matmul(x, self.tied), self.tied)
else:
  y = torch.conv2d(x, torch.permute(self.hwio, [3, 2, 0, 1]))
return y"""
    tied, hwio = small_integers(600, 500), small_integers(3, 3, 128, 160)
    path = scripted(tmp_path / "model", body, compress=True, tied=tied, hwio=hwio)
    row, patch = small_integers(1, 600), small_integers(1, 128, 3, 3)
    with lowtide.load(path, idle_timeout=0.05) as model:
        path.unlink()
        for _ in range(2):
            assert_same(model(row), row @ tied @ tied.T)
            assert_same(model(patch).ravel(), np.einsum("ihw,hwio->o", patch[0], hwio))
            wait_until_asleep(model)


# For each type, its number and that of its list in ONNX, the same in TensorFlow, and its name and list's name there.
LISTS = {
    "f4": (1, 4, 1, 5, "FLOAT", "float_val"),
    "f8": (11, 10, 2, 6, "DOUBLE", "double_val"),
    "f2": (10, 5, 19, 13, "HALF", "half_val"),
    "i1": (3, 5, 6, 7, "INT8", "int_val"),
    "i8": (7, 7, 9, 10, "INT64", "int64_val"),
    "?": (9, 5, 10, 11, "BOOL", "bool_val"),
}


def listed_numbers(array):
    return (array.view("u2") if array.dtype == "f2" else array).tolist()


def binary_list(number, array, form):
    is_fixed = array.dtype in ("f4", "f8")
    numbers = [value.tobytes() for value in array] if is_fixed else [varint(int(n)) for n in listed_numbers(array)]
    if form == "unpacked":
        tag = varint(number << 3 | ({4: 5, 8: 1}[array.itemsize] if is_fixed else 0))
        return b"".join(tag + value for value in numbers)
    step = len(numbers) if form == "packed" else 777
    # Another field lies between the runs.
    return field(99, "gap").join(
        field(number, b"".join(numbers[at : at + step])) for at in range(0, len(numbers), step)
    )


def onnx_constant(count, dtype, elements):
    tensor = elements + field(1, count) + field(2, LISTS[dtype][0]) + field(8, "w")
    return w.onnx(w.onnx_graph([w.onnx_node("Identity", ["w"], ["y"])], inputs=[]) + field(5, tensor))


def graph_constant(count, dtype, elements):
    tensor = elements + field(1, LISTS[dtype][2]) + field(2, field(2, field(1, count)))
    return field(1, w.tf_node("w", "Const", value=field(8, tensor)), w.tf_node("y", "Identity", ["w"]))


def text_constant(count, dtype, elements):
    tensor = f"{elements} dtype: DT_{LISTS[dtype][4]} tensor_shape {{ dim {{ size: {count} }} }}"
    constant = f'node {{ name: "w" op: "Const" attr {{ key: "value" value {{ tensor {{ {tensor} }} }} }} }}'
    return (constant + ' node { name: "y" op: "Identity" input: "w" }').encode()


def text_list(array, dtype, form):
    name, words = LISTS[dtype][5], [str(number) for number in listed_numbers(array)]
    if form == "unpacked":
        return "\n".join(f"{name}: {word}" for word in words)
    if form == "runs":
        runs = (", ".join(words[at : at + 777]) for at in range(0, len(words), 777))
        return "".join(f"{name}: [{run}]; # comment\n unknown {{ a: '}}' }}" for run in runs)
    escaped = [f"\\{byte:03o}" for byte in array.tobytes()]
    return "tensor_content: " + "\n".join(f'"{"".join(escaped[at : at + 999])}"' for at in range(0, len(escaped), 999))


@pytest.mark.parametrize("form", ["packed", "unpacked", "runs"])
@pytest.mark.parametrize("dtype", LISTS)
def test_listed_elements_give_their_values(tmp_path, dtype, form):
    for count in (5, 5000):
        array = np.random.default_rng(2).integers(-100, 100, count).astype(dtype)
        files = [
            onnx_constant(count, dtype, binary_list(LISTS[dtype][1], array, form)),
            graph_constant(count, dtype, binary_list(LISTS[dtype][3], array, form)),
            text_constant(count, dtype, text_list(array, dtype, form)),
        ]
        for content in files:
            (tmp_path / "model").write_bytes(content)
            with lowtide.load(tmp_path / "model") as model:
                assert_same(model(), array)


@pytest.mark.parametrize("form", ["packed", "unpacked", "runs"])
def test_a_list_is_decoded_across_pieces_and_its_last_element_repeats(tmp_path, form):
    array = np.arange(-20_000, 20_000) ** 3
    files = [graph_constant(40_100, "i8", binary_list(10, array, form))]
    files += [text_constant(40_100, "i8", text_list(array, "i8", form))] if form != "packed" else []
    for content in files:
        (tmp_path / "model").write_bytes(content)
        assert_same(lowtide.load(tmp_path / "model")(), np.pad(array, (0, 100), "edge"))


GROWTH = """
import sys, time, lowtide, numpy as np
status = lambda key: int(open("/proc/self/status").read().split(key)[1].split()[0]) << 10
path, x = sys.argv[1], np.arange(4)
limit = lowtide.plan(path, x, threads=1).total_bytes
open("/proc/self/clear_refs", "w").write("5")
before = status("RssAnon:"), status("VmRSS:")
model = lowtide.load(path, threads=1, memory_limit=limit, idle_timeout=0.1)
first = model(x)
while any(entry.purpose == "weights" and entry.bytes for entry in model.memory().entries):
    time.sleep(0.01)
idle = status("RssAnon:") - before[0]
assert (model(x) == first).all() and (first == float(sys.argv[2])).all()
print(limit, status("VmHWM:") - before[1], idle)
"""
LARGE = 16 * MIB


def large_archive(path):
    scripted(path, "return torch.index_select(self.w, 0, x)", compress=True, w=np.ones(LARGE // 4, "f4"))
    return 1


def large_list(path):
    tensor = field(1, LARGE // 8) + field(2, 7) + field(8, "w") + field(7, b"\x01" * (LARGE // 8))
    path.write_bytes(w.onnx(w.onnx_graph([w.onnx_node("Gather", ["w", "x"], ["y"])]) + field(5, tensor)))
    return 1


def large_text(path):
    constant = text_constant(LARGE // 4, "f4", f'tensor_content: "{"A" * LARGE}"').decode()
    gather = 'op: "Gather" input: "w" input: "x" } node { name: "x" op: "Placeholder" attr { key: "dtype" value {'
    path.write_text(constant.replace('op: "Identity" input: "w"', gather + " type: DT_INT64 } }"))
    return struct.unpack("f", b"AAAA")[0]


@pytest.mark.parametrize("write", [large_archive, large_list, large_text])
def test_decoded_weights_cost_what_plain_ones_do(tmp_path, write):
    value = write(tmp_path / "model")
    limit, peak, idle = map(int, python("-c", GROWTH, tmp_path / "model", value).stdout.split())
    assert LARGE < limit < LARGE + 2 * MIB
    assert LARGE / 2 < peak < limit + 8 * MIB
    assert idle < 3 * MIB


def replace(path, content):
    path.with_suffix(".new").write_bytes(content)
    path.with_suffix(".new").replace(path)


def a_script(folder):
    def write(path, value):
        return scripted(path, "return torch.add(x, self.w)", w=np.full(100, value, "f4"))

    path, other = write(folder / "model.pt", 1), write(folder / "other.pt", 2)
    return path, np.ones(100, "f4"), path, other.read_bytes()


def external_data(folder):
    a, b = small_integers(2, 100)
    return with_external_data(folder, a, b, lambda *_: ""), a, folder / "weights.bin", a.tobytes() * 2


def a_saved_model(folder):
    """Its shard grows by bytes that no checksum covers."""
    path = shutil.copytree(FIXTURES / "tensorflow/keras_vision", folder / "model")
    return path, PICTURE.transpose(0, 2, 3, 1), path / SHARD, (path / SHARD).read_bytes() + b"more"


@pytest.mark.parametrize("duplicate", [lambda model: pickle.loads(pickle.dumps(model)), copy.copy, copy.deepcopy])
@pytest.mark.parametrize("make", [a_script, external_data, a_saved_model])
def test_a_duplicate_is_the_same_model_or_names_the_file(tmp_path, make, duplicate):
    path, x, file, deployed = make(tmp_path)
    model, original = lowtide.load(path), file.read_bytes()
    expected = model(x)
    replace(file, deployed)
    with duplicate(model) as stale:
        assert isinstance(stale, lowtide.Model) and stale.path == path
        for use in (lambda: stale(x), lambda: stale.reserve(x), lambda: stale.inputs):
            with pytest.raises(lowtide.ModelError, match=f"{file.name} has changed"):
                use()
    replace(file, original)
    assert_same(duplicate(model)(x), expected)
    assert_same(duplicate(stale)(x), expected)


def test_a_worker_that_cannot_load_a_model_raises_from_the_call(tmp_path):
    path, x, _, deployed = a_script(tmp_path)
    model = lowtide.load(path, memory_limit="8MiB", threads=1)
    huge = scripted(tmp_path / "huge.pt", "return x", w=np.ones(4 * MIB, "f4")).read_bytes()
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert_same(pool.apply_async(model, [x]).get(60), x + 1)
        for change, error in [
            (lambda: replace(path, deployed), lowtide.ModelError),
            (lambda: replace(path, huge), lowtide.MemoryLimitError),
            (path.unlink, lowtide.ModelError),
        ]:
            change()
            with pytest.raises(error, match=r"model\.pt"):
                pool.apply_async(model, [x]).get(60)
