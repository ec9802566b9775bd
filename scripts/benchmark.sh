#!/usr/bin/env bash
# The side-by-side benchmark. It installs lowtide and its peers into build/benchmark-venv, exports the models, and writes
# tables and a chart to build/benchmark. Nothing else should be running meanwhile. --help lists the options.
set -euo pipefail
cd "$(dirname "$0")/.."

export VIRTUAL_ENV=$PWD/build/benchmark-venv
export PATH=$VIRTUAL_ENV/bin:$PATH

[[ -x $VIRTUAL_ENV/bin/uv ]] || { python3 -m venv "$VIRTUAL_ENV" && pip install --quiet uv; }
uv pip install --quiet --compile-bytecode --requirements scripts/requirements.txt openvino --reinstall-package lowtide .
python -m scripts.benchmark "$@"
