#!/usr/bin/env bash
# Runs `make test-hardware` against the simulator's models of real KMEs, with their delays.
set -euo pipefail
cd "$(dirname "$0")/.."

qkdkem=${CARGO_TARGET_DIR:-target}/debug/qkdkem
work=$(mktemp -d)
simulator=
trap '[[ -z $simulator ]] || kill "$simulator"; rm -rf "$work"' EXIT

for profile in cerberis-xgr qukaydee; do
    dir=$work/$profile
    coproc "$qkdkem" sim --profile "$profile" --dir "$dir"
    simulator=$!
    until read -r -t 60 -u "${COPROC[0]}" line || exit 1; [[ $line == Ready* ]]; do :; done
    # A busy machine must not pass for a slow KME.
    sed -i 's/^\[kme\]$/&\ntimeout = "20s"/' "$dir"/{alice,bob}/qkdkem.toml

    make test-hardware FEATURES=research A="$dir/alice/qkdkem.toml" B="$dir/bob/qkdkem.toml" \
        REPORT="$work/$profile.md"
    kill "$simulator"
    wait "$simulator"
    simulator=
done
