#!/bin/sh
# Usage: archive.sh CARGO_ARCHIVE OUTPUT
# Makes the static library. It exports only what qkdkem.h declares and qkdkem_autoload, so that it
# links beside another provider or another Rust library.
set -eu
here=$(dirname "$0")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

for name in register autoload; do
    # shellcheck disable=SC2046,SC2086 # these are lists of flags
    "${CC:-cc}" -O2 -fPIC -Wall ${CFLAGS:-} $(pkg-config --cflags libcrypto) \
        -c "$here/$name.c" -o "$work/$name.o"
done
# Each function has a section of its own, which slows every tool that reads the library. Once the
# unused ones are dropped, the rest are joined.
for name in text rodata data.rel.ro data bss gcc_except_table; do
    echo "SECTIONS { .$name 0 : { *(.$name .$name.*) } }"
done >"$work/join.ld"
"${LD:-ld}" --relocatable --gc-sections --force-group-allocation --strip-debug --script "$work/join.ld" \
    --undefined=OSSL_provider_init "$1" -o "$work/provider.o"
"${OBJCOPY:-objcopy}" --redefine-sym OSSL_provider_init=qkdkem_provider_init \
    --keep-global-symbol=qkdkem_provider_init \
    --remove-section=.llvmbc --remove-section=.llvmcmd "$work/provider.o"
rm -f "$2"
"${AR:-ar}" rcsD "$2" "$work/autoload.o" "$work/register.o" "$work/provider.o"
