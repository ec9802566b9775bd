"""The command and the examples."""

import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys

import lowtide
import numpy as np
import pytest
from support import DIGITS, ROOT, SEVEN, python

EXAMPLES = ROOT / "examples/python"

# One machine that talks to nobody. Ray asks the clouds' metadata services where it runs, even with usage reports off,
# unless it finds a cluster's configuration in the home folder.
LOCAL_RAY = """
import os, pathlib, runpy, sys
pathlib.Path("~/ray_bootstrap_config.yaml").expanduser().write_text("provider: {type: local}")
os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
import ray
ray.init("local", num_cpus=3, num_gpus=0, resources={"TPU": 0}, include_dashboard=False, object_store_memory=100 << 20)
try:
    assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
    sys.argv.pop(0)
    runpy.run_path(sys.argv[0], run_name="__main__")
finally:
    ray.shutdown()
"""


def test_the_command_runs_a_model():
    done = python("-m", "lowtide", "run", DIGITS, SEVEN, "--labels", DIGITS.with_name("labels.txt"))
    assert "seven" in done.stdout.replace("seven.png", "")
    failed = subprocess.run([sys.executable, "-m", "lowtide", "inspect", "absent.pt", "--json"], capture_output=True)
    assert failed.returncode == 1 and "absent.pt" in json.dumps(json.loads(failed.stdout))


def test_the_command_owns_only_a_process_that_was_started_for_it(tmp_path):
    ask = "import sys, lowtide.__main__ as command; print(command.owns_process())"
    for name, owns in [("lowtide", "True"), ("service.py", "False")]:
        (tmp_path / name).write_text(ask)
        assert python(tmp_path / name, "run", "model.pt").stdout.strip() == owns
    assert python("-c", f"import sys; sys.argv = ['lowtide', 'run']; {ask}").stdout.strip() == "False"


def test_watch_leaves_its_program_as_it_would_be_alone():
    watch = [sys.executable, "-m", "lowtide", "watch", "--"]
    show = ["sh", "-c", "echo $LOWTIDE_NVRTC; grep -E 'Sig(Ign|Blk)' /proc/self/status; exit 3"]
    alone, watched = (subprocess.run(command, capture_output=True) for command in (show, watch + show))
    assert (watched.returncode, watched.stdout) == (3, alone.stdout)

    with subprocess.Popen([*watch, "sh", "-c", "echo ready; exec sleep 600"], stdout=subprocess.PIPE) as running:
        assert running.stdout.readline() == b"ready\n"
        running.terminate()
        assert running.stdout.read() == b"" and running.wait(20) == -signal.SIGTERM


def test_ctrl_c_stops_the_command():
    start = """
import signal, sys, threading, time
from lowtide.__main__ import main
signal.signal(signal.SIGINT, signal.default_int_handler)
def report():
    while signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        time.sleep(0.01)
    print("running", flush=True)
threading.Thread(target=report, daemon=True).start()
main()
"""
    command = [sys.executable, "-c", start, "bench", DIGITS, SEVEN, "--seconds", "60"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as running:
        try:
            assert "running\n" in running.stdout
            running.send_signal(signal.SIGINT)
            assert running.wait(20) == -signal.SIGINT
        finally:
            running.kill()


@pytest.fixture
def photos(tmp_path):
    """A folder of pictures, and the features of each by name."""
    pillow = pytest.importorskip("PIL.Image")
    folder, seven = tmp_path / "photos", pillow.open(SEVEN)
    folder.mkdir()
    (folder / "notes.txt").write_text("not a picture")
    shutil.copy(SEVEN, folder)
    seven.rotate(180).resize((90, 70)).convert("RGB").save(folder / "turned.JPG")
    seven.rotate(90).save(folder / "sideways.png")
    with lowtide.load(DIGITS, image=lowtide.Image(112, mean=0.5, std=0.5)) as model:
        return folder, {path.name: model(pillow.open(path))[0] for path in folder.iterdir() if path.suffix != ".txt"}


def assert_features(path, expected):
    with np.load(path) as saved:
        assert sorted(saved["names"]) == sorted(expected)
        np.testing.assert_allclose(saved["features"], [expected[name] for name in saved["names"]], atol=1e-6)


def test_the_face_example(photos, tmp_path):
    folder, expected = photos
    done = python(EXAMPLES / "face_features.py", DIGITS, folder, tmp_path / "features.npz")
    assert "lowtide total" in done.stdout
    assert_features(tmp_path / "features.npz", expected)


@pytest.mark.skipif(importlib.util.find_spec("ray") is None, reason="ray[data] is not installed")
def test_the_ray_example(photos, tmp_path):
    folder, expected = photos
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    example = [EXAMPLES / "ray_features.py", DIGITS, folder, tmp_path / "features.npz", "--memory-limit", "32MiB"]
    done = python("-c", LOCAL_RAY, *example, env=inherited | {"HOME": str(tmp_path)}, timeout=300)
    assert "of its 32.0 MiB" in done.stdout
    assert_features(tmp_path / "features.npz", expected)
