#!/bin/sh
# Usage: install.sh install BUILD_DIR | install.sh uninstall
# Reads PREFIX, DESTDIR, LIBDIR and MODULESDIR. docs/deploy.md describes them.
set -eu
umask 022
source=$(cd "$(dirname "$0")/.." && pwd)
action=$1
: "${DESTDIR:=}" "${PREFIX:=/usr/local}"
PREFIX=${PREFIX%/}
: "${LIBDIR:=$PREFIX/lib}"
if [ -z "${MODULESDIR:-}" ]; then
    case $PREFIX in
    /usr | /usr/local) MODULESDIR=$(pkg-config --variable=modulesdir libcrypto) ;;
    *) MODULESDIR=$LIBDIR/ossl-modules ;;
    esac
fi
for dir in "$PREFIX/" "$LIBDIR" "$MODULESDIR"; do
    case $dir in
    /*) ;;
    *) echo "'$dir': PREFIX, LIBDIR and MODULESDIR must be absolute paths" >&2 && exit 2 ;;
    esac
done
share=$PREFIX/share
# What was installed, so that uninstalling needs no build and removes nothing else.
manifest=$DESTDIR$share/qkdkem/installed-files

# put MODE PATH: installs standard input.
put() {
    install -D -m "$1" /dev/stdin "$DESTDIR$2"
    printf '%s\n' "$2" >>"$manifest"
}

# put_all DIR FILE...
put_all() {
    dir=$1
    shift
    for file; do put 644 "$dir/${file##*/}" <"$file"; done
}

install_files() {
    build=$1
    [ -f "$build/libqkdkem.a" ] || { echo "Nothing is built in $build; run 'make build'" >&2 && exit 1; }
    work=$(mktemp -d)
    trap 'rm -rf "$work"' EXIT
    mkdir "$work/man"
    "$build/qkdkem" man-pages "$work/man"
    gzip -9n "$work"/man/*
    for shell in bash fish zsh; do "$build/qkdkem" completions $shell >"$work/$shell"; done
    "$source/packaging/static/archive.sh" "$build/libqkdkem.a" "$work/libqkdkem.a"
    version=$("$build/qkdkem" --version | cut -d' ' -f2)
    prefix_from_pc=$(realpath -ms --relative-to="$LIBDIR/pkgconfig" "$PREFIX/")
    bindir=$(printf %s "$PREFIX/bin" | sed 's/[\\&|]/\\&/g; s/ /\\\\x20/g')

    mkdir -p "${manifest%/*}"
    put 755 "$PREFIX/bin/qkdkem" <"$build/qkdkem"
    put 644 "$MODULESDIR/qkdkem.so" <"$build/libqkdkem.so"
    put_all "$LIBDIR" "$work/libqkdkem.a"
    put_all "$PREFIX/include" "$source/packaging/static/qkdkem.h"
    sed "s|@VERSION@|$version|; s|@PREFIX_FROM_PC@|$prefix_from_pc|" \
        "$source/packaging/static/qkdkem.pc.in" | put 644 "$LIBDIR/pkgconfig/qkdkem.pc"
    for unit in "$source"/packaging/systemd/*.service; do
        sed "s|@BINDIR@|$bindir|" "$unit" | put 644 "$PREFIX/lib/systemd/system/${unit##*/}"
    done
    put 644 "$PREFIX/lib/sysusers.d/qkdkem.conf" <"$source/packaging/systemd/sysusers.conf"
    put_all "$share/man/man1" "$work"/man/*.1.gz
    put_all "$share/man/man5" "$work"/man/*.5.gz
    put 644 "$share/bash-completion/completions/qkdkem" <"$work/bash"
    put 644 "$share/fish/vendor_completions.d/qkdkem.fish" <"$work/fish"
    put 644 "${ZSHDIR:-$share/zsh/site-functions}/_qkdkem" <"$work/zsh"
    put_all "$share/qkdkem/prometheus" "$source"/packaging/prometheus/*
    put_all "$share/doc/qkdkem" "$source"/README.md "$source"/CHANGELOG.md "$source"/LICENSE-*
    put_all "$share/doc/qkdkem/docs" "$source"/docs/*.md
    put_all "$share/doc/qkdkem/recipes" "$source"/cli/recipes/*.*
    sed -i 's|(\.\./cli/recipes/|(../recipes/|' "$DESTDIR$share/doc/qkdkem/docs"/*.md
    sort -u -o "$manifest" "$manifest"
}

uninstall_files() {
    if [ ! -f "$manifest" ]; then
        echo "Nothing is installed in $DESTDIR$PREFIX; give the PREFIX and DESTDIR of the install" >&2
        return
    fi
    while IFS= read -r path; do rm -f "$DESTDIR$path"; done <"$manifest"
    rm "$manifest"
    find "$DESTDIR$share/qkdkem" "$DESTDIR$share/doc/qkdkem" -type d -empty -delete
}

case $action in
install) install_files "$2" ;;
uninstall) uninstall_files ;;
*) echo "usage: $0 install BUILD_DIR | uninstall" >&2 && exit 2 ;;
esac
