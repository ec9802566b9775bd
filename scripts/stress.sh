#!/usr/bin/env bash
# Runs the tests of the memory promise at full length, on full-size models, and prints each figure beside its bound.
#
#   scripts/stress.sh [cpu|gpu|feeds|gpu-feeds] [TEST_BINARY]
#
# It needs the packages of scripts/requirements.txt, and 6 GiB of memory. The GPU's figures are the whole card's, so
# nothing else may be using it. A prebuilt TEST_BINARY of lowtide's `runtime` or `feeds` tests spares the need for
# Rust. Feeds need no models, and on the CPU they need libavcodec.
set -euo pipefail
cd "$(dirname "$0")/.."

export LOWTIDE_STRESS=${LOWTIDE_STRESS:-$PWD/build/models}

case ${1:-cpu} in
    cpu) suite=runtime selection=(::cpu) ;;
    gpu) suite=runtime selection=(::gpu_ --ignored) ;;
    feeds) suite=feeds selection=(::with_libavcodec --ignored) ;;
    gpu-feeds) suite=feeds selection=(::gpu_ --ignored) ;;
    *) sed -n '2,8s/^# \?//p' "$0" >&2 && exit 2 ;;
esac
if [[ $suite == runtime ]]; then
    python3 -m scripts.compare export face resnet50 unet minilm --formats traced --offline --folder "$LOWTIDE_STRESS"
fi
if [[ -n ${2:-} ]]; then runner=("$2"); else runner=(cargo test --release -p lowtide --test "$suite" --); fi
"${runner[@]}" "${selection[@]}" --test-threads=1 --nocapture
