#!/bin/sh
# Checks the dependencies' licences and sources, and their advisories if the database can be had.
set -eu
cd "$(dirname "$0")/.."

if ! command -v cargo-deny >/dev/null; then
    echo "cargo-deny is missing; run scripts/setup.sh, or: cargo install --locked cargo-deny" >&2
    exit 1
fi
cargo deny --locked check bans licenses sources

# A failed download may still leave an earlier copy to check against.
timeout 60 cargo deny fetch db 2>/dev/null || echo "The RustSec database could not be updated." >&2
if ls -d "${CARGO_HOME:-$HOME/.cargo}"/advisory-dbs/*/crates >/dev/null 2>&1; then
    cargo deny --locked check --disable-fetch advisories
else
    echo "Advisories were NOT checked: there is no copy of the RustSec database." >&2
fi
