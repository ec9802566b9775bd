#!/usr/bin/env bash
# The entry point of every benchmark. --help lists them. Nothing else should be running meanwhile.
#
# It first installs lowtide and its peers into build/benchmark-venv. With --no-install it uses the Python on the PATH as
# it is, which suits a machine that has no network or no Rust.
set -euo pipefail
cd "$(dirname "$0")/.."

install=true arguments=()
for argument in "$@"; do
    case $argument in
        --no-install) install=false ;;
        *) arguments+=("$argument") ;;
    esac
done

if $install; then
    export VIRTUAL_ENV=$PWD/build/benchmark-venv
    export PATH=$VIRTUAL_ENV/bin:$PATH
    [[ -x $VIRTUAL_ENV/bin/uv ]] || { python3 -m venv "$VIRTUAL_ENV" && pip install --quiet uv; }
    packages=(--requirements scripts/requirements.txt openvino)
    [[ ${arguments[0]:-} != cycle ]] || packages+=(tensorflow-cpu)
    uv pip install --quiet --compile-bytecode "${packages[@]}" --reinstall-package lowtide .
    # These measure whole processes, so they need the command without Python around it.
    case ${arguments[0]:-} in formats | cycle | watch) cargo build --release --bin lowtide ;; esac
fi
exec python3 -m scripts.benchmark "${arguments[@]}"
