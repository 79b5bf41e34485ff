#!/bin/sh
# Checks the dependencies' licences and sources, and their advisories if there is a copy of the
# RustSec database. With ADVISORIES=fetch it downloads that from GitHub first.
set -eu
cd "$(dirname "$0")/.."

if ! command -v cargo-deny >/dev/null; then
    echo "cargo-deny is missing; 'make deny' installs it" >&2
    exit 1
fi
cargo deny --locked check bans licenses sources

[ "${ADVISORIES:-}" != fetch ] || cargo deny fetch db
if ls -d "${CARGO_HOME:-$HOME/.cargo}"/advisory-dbs/*/crates >/dev/null 2>&1; then
    cargo deny --locked check --disable-fetch advisories
else
    echo "Advisories were NOT checked: there is no copy of the RustSec database (make deny ADVISORIES=fetch)." >&2
fi
