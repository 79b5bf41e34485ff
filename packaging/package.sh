#!/bin/sh
# Usage: package.sh BUILD_DIR OUTPUT_DIR [FEATURES]
# Makes a tarball, and a .deb where debhelper is. DEBFULLNAME and DEBEMAIL name another maintainer.
set -eu
umask 022
here=$(cd "$(dirname "$0")" && pwd)
build=$1 output=$2
version=$("$build/qkdkem" --version | cut -d' ' -f2)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$output"
"$here/copyright.py" "${3:-}" >"$work/copyright"
rust_notices=$(rustc --print sysroot)/share/doc/rust/COPYRIGHT-library.html

# stage ROOT PREFIX LIBDIR MODULESDIR
stage() {
    DESTDIR=$1 PREFIX=$2 LIBDIR=$3 MODULESDIR=$4 "$here/install.sh" install "$build"
    rm "$1$2/share/qkdkem/installed-files"
    cp "$work/copyright" "$1$2/share/doc/qkdkem"
    [ ! -f "$rust_notices" ] || cp "$rust_notices" "$1$2/share/doc/qkdkem"
}

name=qkdkem-$version-$(uname -m)-linux
stage "$work/tar" /usr/local /usr/local/lib /usr/local/lib/ossl-modules
mv "$work/tar/usr/local" "$work/$name"
strip --strip-unneeded "$work/$name/bin/qkdkem" "$work/$name/lib/ossl-modules/qkdkem.so"
tar -C "$work" --sort=name --owner=0 --group=0 --numeric-owner -czf "$output/$name.tar.gz" "$name"
echo "$output/$name.tar.gz"

if ! command -v dh >/dev/null; then
    echo "No .deb was made: that needs debhelper" >&2
    exit 0
fi
deb=qkdkem_${version}_$(dpkg --print-architecture).deb
libdir=/usr/lib/$(dpkg-architecture --query DEB_HOST_MULTIARCH)
export ZSHDIR=/usr/share/zsh/vendor-completions
stage "$work/deb/staged" /usr "$libdir" "$libdir/ossl-modules"
cp -r "$here/debian" "$work/deb"
(
    cd "$work/deb"
    if [ "$(dpkg-parsechangelog --show-field Version)" != "$version" ]; then
        echo "Add version $version to $here/debian/changelog" >&2
        exit 1
    fi
    project=$(sed -n 's/^Maintainer: //p' debian/control)
    email=${project#*<}
    export MAINTAINER="${DEBFULLNAME:-${project% <*}} <${DEBEMAIL:-${email%>}}>"
    # The units' directory differs between Debian's releases, so debhelper chooses it.
    for unit in staged/usr/lib/systemd/system/*.service; do mv "$unit" "debian/qkdkem.${unit##*/}"; done
    rm -r staged/usr/lib/systemd staged/usr/share/doc/qkdkem/LICENSE-*
    DH_QUIET=1 debian/rules binary >/dev/null
)
mv "$work/$deb" "$output"
echo "$output/$deb"
