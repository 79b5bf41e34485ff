#!/bin/sh
# Usage: link.sh SOURCE BUILD_DIR OUTPUT
# Makes the plugin from strongSwan's configured SOURCE and the Rust half that cargo left in BUILD_DIR.
set -eu
source=$1 build=$2 output=$3
headers=$source/src/libstrongswan

fail() {
    echo "strongswan: $*" >&2
    exit 1
}

[ -f "$source/config.h" ] || fail "$source has no config.h; run ./configure in strongSwan's source first"
[ -f "$headers/crypto/key_exchange.h" ] || fail "the plugin needs the source of strongSwan 5.9.7 or later"

# The controller's functions gained an argument within 5.9, and the version is no number to test.
controller=$(grep -q max_level "$source/src/libcharon/control/controller.h" && echo HAS || echo LACKS)

# The Rust half's symbols stay hidden. Its thread-local destructors outlast the plugin, hence nodelete.
"${CC:-cc}" -shared -fPIC -O2 -Wall -Wno-format -fvisibility=hidden -D_GNU_SOURCE \
    "-DCONTROLLER_${controller}_LEVEL" -include "$source/config.h" \
    -isystem "$headers" -isystem "$source/src/libcharon" -o "$output" \
    "$(dirname "$0")"/c/*.c "$build/libqkdkem_strongswan.a" -lm -ldl -lpthread \
    -Wl,--exclude-libs,ALL,--gc-sections,--strip-debug,-z,nodelete,-z,relro
