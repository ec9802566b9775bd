"""The test runner, on small test binaries that rustc builds here."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

RUNNER = Path(__file__).parents[1] / "run_tests.py"

SOURCE = """
#[test] fn plain() { assert!(std::path::Path::new("Cargo.toml").exists()) }
#[test] #[should_panic] fn expected_panic() { panic!() }
#[test] #[ignore = "needs the video corpus"] fn corpus() {}
#[test] #[ignore = "needs the video corpus and minutes"] fn slow() {}
#[test] #[ignore = "needs the ONNX node cases"] fn good_case() {}
#[test] #[ignore = "needs the ONNX node cases"] fn bad_case() { panic!("a wrong answer") }
#[test] #[ignore = "needs libavcodec"] fn exits_early() { std::process::exit(0) }
#[test] #[ignore = "needs NVRTC"] fn hangs() { loop { std::thread::park() } }
#[test] #[ignore = "needs a GPU"] fn first_on_card() { println!("process {}", std::process::id()) }
#[test] #[ignore = "needs a GPU"] fn second_on_card() { println!("process {}", std::process::id()) }
"""


def compile_tests(folder, source):
    subprocess.run(["rustc", "--test", "-o", folder / "lowtide.sample.test", "-"], input=source.encode(), check=True)
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return compile_tests(tmp_path_factory.mktemp("binaries"), SOURCE)


def run(folder, *arguments, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LOWTIDE_")} | variables
    command = [sys.executable, RUNNER, "--prebuilt", folder, *arguments]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def test_unmet_needs_are_listed_as_skipped(folder):
    status, output = run(folder, "--without=a GPU", "--without=NVRTC", "--without=libavcodec")
    assert status == 0 and output.endswith("2 passed, 0 failed, 8 skipped\n")
    assert "skipped lowtide/sample slow: needs the video corpus and minutes" in output


def test_every_need_of_a_test_must_be_met(folder):
    status, output = run(folder, "--needing=the video corpus", LOWTIDE_VIDEO_CORPUS="/")
    assert status == 0 and "slow: needs minutes" in output and "1 passed, 0 failed, 1 skipped" in output
    assert "2 passed, 0 failed" in run(folder, "--needing=the video corpus", "--slow", LOWTIDE_VIDEO_CORPUS="/")[1]


def test_a_failure_is_named_with_its_output(folder):
    status, output = run(folder, "--needing=the ONNX node cases", LOWTIDE_ONNX_NODES="/")
    assert status == 1 and "a wrong answer" in output
    assert output.endswith("FAILED lowtide/sample bad_case\n1 passed, 1 failed, 0 skipped\n")


@pytest.mark.parametrize("test", ["exits_early", "hangs"])
def test_a_test_that_does_not_finish_fails(folder, test):
    status, output = run(folder, test, "--timeout=0.5", LOWTIDE_LIBAVCODEC="/", LOWTIDE_NVRTC="/")
    assert status == 1 and "0 passed, 1 failed" in output


def test_each_gpu_test_has_its_own_process(folder, tmp_path):
    (tmp_path / "nvidia-smi").symlink_to("/bin/true")
    status, output = run(folder, "--needing=a GPU", PATH=f"{tmp_path}:{os.environ['PATH']}")
    assert status == 0 and len({line.split()[-1] for line in output.splitlines() if "process " in line}) == 2


def test_a_run_in_which_nothing_ran_or_a_requirement_is_unmet_fails(folder):
    assert run(folder, "corpus")[0] == run(folder, "no such test")[0] == 1
    status, output = run(folder, "plain", "--require=the video corpus")
    assert status == 1 and "LOWTIDE_VIDEO_CORPUS" in output


@pytest.mark.parametrize("attribute", ["ignore", 'ignore = "NVRTC"', 'ignore = "needs NVRTC and luck"'])
def test_an_unknown_reason_is_an_error(tmp_path, attribute):
    status, output = run(compile_tests(tmp_path, f"#[test] fn fine() {{}} #[test] #[{attribute}] fn odd() {{}}"))
    assert status == 1 and "odd is ignored for the unknown reason" in output
