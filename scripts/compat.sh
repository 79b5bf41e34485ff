#!/usr/bin/env bash
# Takes the release that tests/compat/released-commit names from git history.
#
#   scripts/compat.sh build   builds its module and command into $QKDKEM_CACHE, once
#   scripts/compat.sh api     checks that etsi-client and qkdkem-rustls still have its public API
set -euo pipefail
cd "$(dirname "$0")/.."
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
  export CARGO_TARGET_DIR=$work/target CARGO_BUILD_BUILD_DIR=$work/target CARGO_INCREMENTAL=0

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

# describe DIR has rustdoc describe the two public crates in JSON, in DIR/doc. Left to itself,
# cargo-semver-checks would compile all dependencies anew for each crate of each version.
describe() {
  # JSON is a nightly feature. Only rustdoc is told so, since build scripts would notice and run again.
  printf '#!/bin/sh\nRUSTC_BOOTSTRAP=1 exec rustdoc "$@" %s\n' \
    '-Z unstable-options --output-format json --document-private-items --document-hidden-items --cap-lints allow' \
    >"$source/rustdoc"
  chmod +x "$source/rustdoc"
  RUSTDOC=$source/rustdoc "$cargo" doc --quiet -p etsi-client -p qkdkem-rustls --lib --no-deps --target-dir "$1" "${@:2}"
}

api() {
  local source=$target/compat-api
  unpack "$source"
  # Nothing here is linked, so the checkout's compiled dependencies can be shared. The release gets
  # a version number of its own, which gives its artifacts other names than the checkout's.
  export CARGO_BUILD_BUILD_DIR=$target CARGO_TARGET_DIR=$source/target
  sed -i -E -e 's/^version = ".*"/version = "0.0.0"/' -e 's/(\{ path = "[^"]+"), version = "[^"]+"/\1/' "$source/Cargo.toml"
  (cd "$source" && describe "$source/old")
  describe "$source/new" --locked
  # By the version numbers alone, a step such as 0.1 to 0.2 could break anything. --release-type
  # overrules them, and allows only additions.
  local old
  for old in "$source"/old/doc/*.json; do
    PATH=$PATH:$cache/tools/bin "$cargo" semver-checks --release-type minor \
      --baseline-rustdoc "$old" --current-rustdoc "$source/new/doc/${old##*/}"
  done
}

case ${1-} in
build | api) "$1" ;;
*) fail "say build or api; the top of this file explains them" ;;
esac
