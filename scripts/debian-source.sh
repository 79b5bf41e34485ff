#!/usr/bin/env bash
# Unpacks the upstream source in one of Debian's source packages, without Debian's patches.
#
#   scripts/debian-source.sh RELEASE PACKAGE TREE
#
# RELEASE is a code name such as trixie, or "installed". The package comes from the machine's own
# mirror, through lists of our own.
set -euo pipefail
shopt -s extglob
installed=$(sed -n 's/^VERSION_CODENAME=//p' /etc/os-release)
release=${1/installed/$installed} package=$2 tree=$(realpath -m "$3")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

echo "setup: unpacking $package from Debian's $release into $tree"
mkdir -p "$work"/{lists/partial,parts}
cd "$work"
apt-get indextargets --format "deb-src \$(REPO_URI) $release main" \
  'Identifier: Packages' "Release: $installed" 'Component: main' | sort -u >sources.list
apt=(apt-get -qq -o "Dir::Etc::SourceList=$work/sources.list" -o "Dir::Etc::SourceParts=$work/parts"
  -o "Dir::State::Lists=$work/lists" -o "Dir::Cache=$work")
if ! { "${apt[@]}" update && "${apt[@]}" source --download-only --tar-only "$package"; } &>log; then
  cat log >&2
  exit 1
fi
rm -rf "$tree"
mkdir -p "$tree"
tar -C "$tree" --strip-components=1 --no-same-owner -xf "$package"_*.orig.tar.@(gz|bz2|xz)
