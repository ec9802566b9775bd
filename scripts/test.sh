#!/usr/bin/env bash
# Runs every test that needs no GPU, after installing what they need into .venv.
#
#   scripts/test.sh [setup|rust|python|c]...    run these parts, or all of them
#
# It needs Rust, Python 3.10 or later, a C++ compiler and pkg-config.
set -euo pipefail
cd "$(dirname "$0")/.."

export VIRTUAL_ENV=$PWD/.venv
export PATH=$VIRTUAL_ENV/bin:$PATH

setup() {
    [[ -x $VIRTUAL_ENV/bin/uv ]] || { python3 -m venv "$VIRTUAL_ENV" && pip install --quiet uv; }
    uv pip install --quiet --requirements scripts/requirements-test.txt
}

# PyAV's wheel carries libavcodec, so the tests of video need no FFmpeg from the system.
use_libavcodec_of_pyav() {
    : "${LOWTIDE_LIBAVCODEC:=$(python -c 'import sysconfig; print(sysconfig.get_path("platlib"))')/av.libs}"
    export LOWTIDE_LIBAVCODEC
}

rust() {
    python scripts/fixtures/onnx_nodes.py target/onnx-nodes
    # `setup` has installed what these needs name, so a skip for want of one would be a fault.
    LOWTIDE_ONNX_NODES=$PWD/target/onnx-nodes python scripts/run_tests.py --without "a GPU" \
        --require NVRTC --require libavcodec --require "the ONNX node cases"
    cargo test --locked --workspace --doc
    python -m scripts.untrusted limits target/debug/lowtide --quick
    python -m scripts.untrusted scale target/debug/lowtide --quick
}

python_tests() {
    MATURIN_PEP517_ARGS="--profile dev --locked" uv pip install --quiet --no-build-isolation --reinstall-package lowtide .
    python -m pytest python/tests scripts/tests
}

for part in "${@:-all}"; do
    case $part in
        setup) setup ;;
        rust) use_libavcodec_of_pyav && rust ;;
        python) python_tests ;;
        c) use_libavcodec_of_pyav && crates/lowtide-c/tests/run.sh ;;
        all) "$0" setup rust python c ;;
        *) sed -n '2,6s/^# \?//p' "$0" >&2 && exit 2 ;;
    esac
done
