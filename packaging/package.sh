#!/bin/sh
# Usage: package.sh BUILD_DIR OUTPUT_DIR
# Makes a tarball, and a .deb where dpkg's tools are.
set -eu
umask 022
here=$(cd "$(dirname "$0")" && pwd)
build=$1 output=$2
version=$("$build/qkdkem" --version | cut -d' ' -f2)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$output"

# stage ROOT PREFIX LIBDIR MODULESDIR
stage() {
    DESTDIR=$1 PREFIX=$2 LIBDIR=$3 MODULESDIR=$4 "$here/install.sh" install "$build"
    rm "$1$2/share/qkdkem/installed-files"
    strip --strip-unneeded "$1$2/bin/qkdkem" "$1$4/qkdkem.so"
}

name=qkdkem-$version-$(uname -m)-linux
stage "$work/tar" /usr/local /usr/local/lib /usr/local/lib/ossl-modules
mv "$work/tar/usr/local" "$work/$name"
tar -C "$work" --sort=name --owner=0 --group=0 --numeric-owner -czf "$output/$name.tar.gz" "$name"
echo "$output/$name.tar.gz"

if ! command -v dpkg-shlibdeps >/dev/null; then
    echo "No .deb was made: that needs dpkg-dev" >&2
    exit 0
fi
root=$work/debian/qkdkem
arch=$(dpkg --print-architecture)
libdir=/usr/lib/$(dpkg-architecture --query DEB_HOST_MULTIARCH)
export ZSHDIR=/usr/share/zsh/vendor-completions
stage "$root" /usr "$libdir" "$libdir/ossl-modules"
cat "$here"/../LICENSE-* >"$root/usr/share/doc/qkdkem/copyright"
mkdir -p "$root/etc/qkdkem" "$root/DEBIAN"
# dpkg-shlibdeps insists on this file, and needs nothing from it.
touch "$work/debian/control"
depends=$(cd "$work" && dpkg-shlibdeps -O "$root/usr/bin/qkdkem" "$root$libdir/ossl-modules/qkdkem.so")
sed "s/@VERSION@/$version/; s/@ARCH@/$arch/; s/@DEPENDS@/${depends#*=}/
    s/@SIZE@/$(du -sk "$root" | cut -f1)/" "$here/deb/control.in" >"$root/DEBIAN/control"
install -m 755 "$here/deb/postinst" "$here/deb/prerm" "$root/DEBIAN"
(cd "$root" && find usr -type f -exec md5sum {} + | sort -k2 >DEBIAN/md5sums)
dpkg-deb --root-owner-group -Zgzip --build "$root" "$output/qkdkem_${version}_$arch.deb" >/dev/null
echo "$output/qkdkem_${version}_$arch.deb"
