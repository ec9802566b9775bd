import json
import mmap
import os
import pickle
import shutil
from pathlib import Path

import lowtide
import numpy as np
import pytest
from lowtide import TensorType
from support import DIGITS, METHODS, NAMED, assert_same, numbers


def test_the_memory_report_prints_shows_and_converts(tmp_path):
    path = shutil.copy(DIGITS, tmp_path / "<script>  &.pt")
    with lowtide.load(path, memory_limit="64 MiB") as model:
        model(numbers(1, 3, 16, 16))
        report, resident_pages = model.memory(), int(Path("/proc/self/statm").read_text().split()[1])
    assert abs(report.resident_bytes - resident_pages * mmap.PAGESIZE) < 2 << 20
    assert {(path.name, "weights"), ("runtime", "arena")} <= {(entry.owner, entry.purpose) for entry in report.entries}
    assert report.total_bytes == sum(entry.bytes for entry in report.entries)
    assert report.total_bytes + report.other_bytes == report.resident_bytes
    assert 0 < report.file_bytes < report.other_bytes and report.card_bytes is None
    assert str(report) == repr(report) and "lowtide total" in str(report)
    assert json.loads(json.dumps(report.to_dict()))["limit_bytes"] == dict(report)["limit_bytes"] == 64 << 20
    html = report._repr_html_()
    assert "&lt;script&gt;  &amp;.pt weights</td>" in html and "<script" not in html and ">64.0 MiB</td>" in html


def test_the_plan_is_the_limit_that_a_shape_needs():
    shape = (64, 3, 16, 16)
    plan = lowtide.plan(DIGITS, shape, threads=1)
    assert plan.outputs == TensorType((64, 10), np.float32) and plan.output_bytes == 64 * 10 * 4
    assert plan == lowtide.plan(DIGITS, named={"picture": numbers(*shape)}, threads=1)
    with lowtide.load(DIGITS, threads=1, memory_limit=plan.total_bytes) as model:
        model.reserve(shape)
        assert model.memory().total_bytes == plan.total_bytes
        with pytest.raises(lowtide.MemoryLimitError, match="limit"):
            model(numbers(640, 3, 16, 16))
        assert model(numbers(*shape)).shape == (64, 10)
        model.runtime.trim()
        assert model.memory().total_bytes == plan.total_bytes - plan.arena_bytes - plan.plan_bytes


def test_a_sequence_is_not_taken_for_a_batch(tmp_path):
    torch = pytest.importorskip("torch")
    sequence, state = torch.zeros(10, 1, 8), torch.zeros(1, 10, 8)
    torch.jit.trace(torch.nn.GRU(8, 8), sequence).save(tmp_path / "time.pt")
    assert lowtide.plan(tmp_path / "time.pt", sequence.shape, memory_limit="1G").largest_batch is None
    torch.jit.trace(torch.nn.GRU(8, 8, batch_first=True), (sequence, state)).save(tmp_path / "state.pt")
    assert lowtide.plan(tmp_path / "state.pt", sequence.shape, state.shape, memory_limit="1G").largest_batch is None


def test_a_plan_shows_its_peak_and_the_largest_batch():
    plan = lowtide.plan(DIGITS, (1, 3, 16, 16), threads=1, memory_limit="4MiB")
    fitting, beyond = (lowtide.plan(DIGITS, (plan.largest_batch + more, 3, 16, 16), threads=1) for more in (0, 1))
    assert fitting.total_bytes <= 4 << 20 < beyond.total_bytes and fitting.largest_batch is None
    assert str(plan).endswith(f" {plan.largest_batch}") and plan.estimates == ()
    assert plan.peak.bytes == plan.lower_bound_bytes <= plan.packed_bytes <= plan.arena_bytes
    assert plan.peak.layer in {tensor.layer for tensor in plan.peak.tensors}
    assert json.loads(json.dumps(plan.to_dict()))["peak"]["step"] == plan.peak.step

    bare = lowtide.plan(DIGITS, (1, 3, 16, 16), device="cuda", keep_cuda_stack_limit=False)
    with_stacks = lowtide.plan(DIGITS, (1, 3, 16, 16), device="cuda")
    assert "device_bytes" in bare.estimates and with_stacks.device_bytes > bare.device_bytes


def test_a_plan_can_be_for_a_named_card():
    small, large = (lowtide.plan(DIGITS, (1, 3, 16, 16), card=card) for card in ("t4", "H100"))
    assert (small.device, small.card, small.precision, large.precision) == ("cuda:0", "T4", "f32", "tf32")
    assert large.device_bytes - small.device_bytes == (132 * 2048 - 40 * 1024) * 1024
    with pytest.raises(lowtide.InputError, match="RTX 4090"):
        lowtide.plan(DIGITS, (1, 3, 16, 16), card="Voodoo")


def test_plans_take_declared_types_pictures_and_gpus():
    plan = lowtide.plan(NAMED, (5, 3), (2,), ())
    assert json.loads(json.dumps(plan.to_dict()))["outputs"]["picked"] == {"shape": [5, 2], "dtype": "f32"}
    plan = lowtide.plan(DIGITS, (480, 640, 3), image=lowtide.Image(16), device="cuda", precision="f16")
    assert (plan.device, plan.precision, plan.outputs) == ("cuda:0", "f16", TensorType((1, 10)))
    with pytest.raises(lowtide.InputError, match="does not fix the shape of 'x'"):
        lowtide.plan(NAMED)
    with pytest.raises(lowtide.InputError, match="not a shape"):
        lowtide.plan(DIGITS, (-1, 3, 16, 16))


def test_inspect(named):
    found = lowtide.inspect(NAMED)
    assert found.format.startswith("ONNX") and not found.unsupported
    assert found.inputs == named.inputs and found.outputs == named.outputs
    assert (found.inputs[0].name, found.inputs[0].dtype, found.inputs[0].shape) == ("x", "f32", ("batch", 3))
    assert [used.name for used in lowtide.inspect(METHODS, entry="lacking").unsupported] == ["aten::linalg_matrix_exp"]


def test_a_model_pickles_as_its_path_and_options(monkeypatch, tmp_path):
    monkeypatch.chdir(METHODS.parent)
    pixels, image = numbers(4, 4, 3, dtype="u1"), lowtide.Image(size=2, mean=[0.1, 0.2, 0.3])
    with lowtide.Runtime(memory_limit="32MiB", threads=1) as runtime:
        model = runtime.load(os.fsencode(METHODS.name), entry="same", image=image)
        expected = model(pixels)
    monkeypatch.chdir(tmp_path)
    pickled = pickle.dumps(model)
    assert len(pickled) < 1000
    with pickle.loads(pickled) as copy:
        assert (copy.path, copy.device, copy.precision) == (METHODS, "cpu", "f32")
        assert copy.memory().limit_bytes == 32 << 20
        assert_same(copy(pixels), expected)
    with pytest.raises(TypeError, match="Pickle its models"):
        pickle.dumps(runtime)


@pytest.mark.parametrize(
    ("kind", "fail"),
    [
        (lowtide.ModelError, lambda: lowtide.load("no such file")),
        (lowtide.ModelError, lambda: lowtide.inspect(__file__)),
        (lowtide.UnsupportedError, lambda: lowtide.load(METHODS, entry="lacking")(numbers(3))),
        (lowtide.InputError, lambda: lowtide.load(DIGITS)(numbers(3))),
        (lowtide.MemoryLimitError, lambda: lowtide.load(DIGITS, memory_limit=1000)),
        (lowtide.DeviceError, lambda: lowtide.load(DIGITS, device="cuda:999")),
    ],
)
def test_errors_have_a_class_and_pickle(kind, fail):
    with pytest.raises(kind) as caught:
        fail()
    copy = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(copy, lowtide.Error) and (type(copy), str(copy)) == (kind, str(caught.value))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("device", "tpu"),
        ("memory_limit", "lots"),
        ("memory_limit", -1),
        ("memory_limit", float("nan")),
        ("threads", 0),
        ("threads", -2),
        ("concurrency", 1.5),
        ("idle_timeout", -1),
        ("precision", "int8"),
        ("image", (112, 112)),
        ("outputs", [1]),
    ],
)
def test_a_bad_option_is_named(name, value):
    with pytest.raises(lowtide.InputError, match=name):
        lowtide.load(DIGITS, **{name: value})


@pytest.mark.parametrize(
    ("name", "value"), [("size", (1, 2, 3)), ("size", 0), ("std", 0), ("mean", "a"), ("layout", "")]
)
def test_a_bad_image_option_is_named(name, value):
    with pytest.raises(lowtide.InputError, match=name):
        lowtide.Image(**{name: value})


def test_every_public_name_exists():
    assert all(getattr(lowtide, name).__module__ == "lowtide" for name in lowtide.__all__)
    assert not hasattr(lowtide, "absent")


def test_an_unknown_option_lists_the_real_ones():
    with pytest.raises(TypeError, match=r"'limit'.*memory_limit"):
        lowtide.load(DIGITS, limit="1GiB")
