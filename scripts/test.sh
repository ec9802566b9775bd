#!/usr/bin/env bash
# Runs every test that needs no GPU, after installing what they need into .venv.
#
#   scripts/test.sh [setup|rust|python|c]...    all of them by default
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

use_libavcodec_of_pyav() {
    : "${LOWTIDE_LIBAVCODEC:=$(python -c 'import sysconfig; print(sysconfig.get_path("platlib"))')/av.libs}"
    export LOWTIDE_LIBAVCODEC
}

rust() {
    python scripts/fixtures/onnx_nodes.py target/onnx-nodes
    cargo test --locked --workspace
    local server_tests=(with_mediamtx)
    if ! command -v mediamtx >/dev/null; then
        server_tests=()
        echo "skipped: the tests against a real RTSP server need mediamtx, which conda-forge has"
    fi
    # These are ignored by a bare `cargo test`, because they need what `setup` installs.
    LOWTIDE_ONNX_NODES=$PWD/target/onnx-nodes cargo test --locked --workspace --tests -- --ignored --nocapture \
        nvrtc_ every_case_matches with_libavcodec "${server_tests[@]}"
    python -m scripts.untrusted limits target/debug/lowtide --quick
    python -m scripts.untrusted scale target/debug/lowtide --quick
}

python_tests() {
    MATURIN_PEP517_ARGS="--profile dev --locked" uv pip install --quiet --no-build-isolation --reinstall-package lowtide .
    python -m pytest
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
