#!/usr/bin/env bash
# Takes the release that tests/compat/released-commit names from git history.
#
#   scripts/compat.sh build   builds its module and command into $QKDKEM_CACHE, once
#   scripts/compat.sh api     checks that the library crates still have its public API
set -euo pipefail
cd "$(dirname "$0")/.."
checkout=$PWD
commit=$(<tests/compat/released-commit)
cache=$(realpath -m "${QKDKEM_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/qkdkem}")
target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
cargo=${CARGO:-cargo}

fail() {
  echo "compat: $*" >&2
  exit 1
}

# unpack DIR puts the release's files there, and nothing else.
unpack() {
  git cat-file -e "$commit^{commit}" 2>/dev/null ||
    fail "git history lacks the released commit $commit; use a full clone, or run: git fetch --unshallow"
  rm -rf "$1"
  mkdir -p "$1"
  git archive "$commit" | tar -x --touch -C "$1"
}

build() {
  local released=$cache/released-$commit
  [[ ! -d $released ]] || return 0
  mkdir -p "$cache"
  work=$(mktemp -d "$released.XXXXXX")
  trap 'rm -rf "$work"' EXIT
  unpack "$work/source"
  echo "compat: building the release into $released"
  cd "$work/source"
  export CARGO_TARGET_DIR=$work/target CARGO_INCREMENTAL=0

  # Cargo gives both versions' artifacts the same names, so they cannot share a target directory.
  # A copy brings the compiled dependencies along, and the checkout's own crates are cleaned from it.
  mkdir -p "$work/target/debug" "$work/out"
  if [[ -d $target/debug/deps ]]; then
    cp -a --reflink=auto "$target"/debug/{.fingerprint,build,deps} "$work/target/debug"
    "$cargo" clean --quiet --locked --workspace
  fi
  "$cargo" build --locked --workspace --features research
  cp "$work"/target/debug/{qkdkem,libqkdkem.so} "$work/out"
  # One rename, so that the tests never find half a build. Another run may have been quicker.
  mv -T "$work/out" "$released" || [[ -d $released ]]
}

# The released crates, tests and fuzz targets must compile with the checkout's libraries in place
# of the ones that they were written for.
api() {
  local source=$target/compat-api
  unpack "$source"
  cd "$source"
  cp "$checkout/Cargo.lock" .
  # With a version of their own, their artifacts get other names than the checkout's.
  sed -i -E -e 's/^version = ".*"/version = "0.0.0"/' \
    -e "s|\{ path = \"([^\"]+)\", version = \"[^\"]+\"|{ path = \"$checkout/\1\"|" Cargo.toml
  CARGO_TARGET_DIR=$target CUSTOM_LIBFUZZER_PATH=./libunused.a \
    "$cargo" check --workspace --features research,fuzz --all-targets ||
    fail "code written for the release no longer compiles; restore the API that it uses"
}

case ${1-} in
build | api) "$1" ;;
*) fail "say build or api; the top of this file explains them" ;;
esac
