#!/usr/bin/env bash
# Runs the tests of the memory promise at full length, on full-size models, and prints each figure beside its bound.
#
#   scripts/stress.sh [cpu|gpu] [TEST_BINARY]
#
# It needs the packages of scripts/requirements.txt, and 6 GiB of memory. The GPU's figures are the whole card's, so
# nothing else may be using it. A prebuilt TEST_BINARY of lowtide's `runtime` tests spares the need for Rust.
set -euo pipefail
cd "$(dirname "$0")/.."

export LOWTIDE_STRESS=${LOWTIDE_STRESS:-$PWD/build/models}
python3 -m scripts.compare export face resnet50 unet minilm --formats traced --offline --folder "$LOWTIDE_STRESS"

case ${1:-cpu} in
    cpu) selection=(::cpu) ;;
    gpu) selection=(::gpu_ --ignored) ;;
    *) sed -n '2,7s/^# \?//p' "$0" >&2 && exit 2 ;;
esac
if [[ -n ${2:-} ]]; then runner=("$2"); else runner=(cargo test --release -p lowtide --test runtime --); fi
"${runner[@]}" "${selection[@]}" --test-threads=1 --nocapture
