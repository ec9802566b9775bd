#!/usr/bin/env bash
# Runs the tests of the memory promise at full length, on full-size models, and prints each figure beside its bound.
#
#   scripts/stress.sh [cpu|gpu|feeds|gpu-feeds] [OPTION]...
#
# `cpu` and `gpu` need the packages of scripts/requirements.txt and 6 GiB of memory, and `feeds` needs libavcodec. The
# GPU's figures are the whole card's, so nothing else may be using it. The options go to scripts/run_tests.py, so
# `--build FOLDER` and `--prebuilt FOLDER` build on one machine and run on another.
set -euo pipefail
cd "$(dirname "$0")/.."

export LOWTIDE_STRESS=${LOWTIDE_STRESS:-$PWD/build/models}

case ${1:-cpu} in
    cpu) target=runtime need=nothing ;;
    gpu) target=runtime need="a GPU" ;;
    feeds) target=feeds need=libavcodec ;;
    gpu-feeds) target=feeds need="a GPU" ;;
    *) sed -n '2,8s/^# \?//p' "$0" >&2 && exit 2 ;;
esac
if [[ $target == runtime && " $*" != *" --build"* ]]; then
    python3 -m scripts.compare export face resnet50 unet minilm --formats traced --offline --folder "$LOWTIDE_STRESS"
fi
exec python3 scripts/run_tests.py --release --test $target --needing "$need" --serial --timeout 7200 "${@:2}"
