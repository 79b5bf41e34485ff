#!/usr/bin/env bash
# Gets strongSwan's source from Debian's source packages, since Debian ships no headers.
#
#   scripts/strongswan.sh headers DIR   DIR/system: the installed version's source, configured
#   scripts/strongswan.sh daemon DIR    DIR/6.0: Debian 13's, with a daemon for the tests in DIR/6.0/root
set -euo pipefail
mkdir -p "$2"
dir=$(realpath "$2")
scripts=$(realpath "$(dirname "$0")")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

fail() {
  echo "strongswan: $*" >&2
  exit 1
}

quietly() {
  "$@" &>"$work/log" || fail "$* failed:"$'\n'"$(tail -n 20 "$work/log")"
}

# Debian's patches change none of the structures that the plugin uses, and would need autoreconf.
unpack() {
  "$scripts/debian-source.sh" "$1" strongswan "$2"
  cd "$2"
}

configure() {
  quietly ./configure --disable-defaults --disable-static --disable-dependency-tracking CFLAGS=-O0 "$@"
}

headers() {
  local version advice="name the daemon's configured source: make strongswan STRONGSWAN_SOURCE=DIR"
  version=$(dpkg-query -W -f '${source:Upstream-Version}' libstrongswan 2>/dev/null) || true
  [[ -n $version ]] || fail "install Debian's strongSwan, or $advice"
  is_there() { grep -qsxF "#define VERSION \"$version\"" "$dir/system/config.h"; }
  ! is_there || return 0
  unpack installed "$dir/system"
  configure
  is_there || fail "Debian's source is not of the installed version, $version; $advice"
}

daemon() {
  [[ ! -e $dir/6.0/installed ]] || return 0
  unpack trixie "$dir/6.0"
  configure --prefix="$PWD/root" --libexecdir="$PWD/root/lib" \
    --enable-{charon,ikev2,vici,openssl,kdf,nonce,pem,pkcs1,socket-default,kernel-netlink,kernel-libipsec}
  quietly make -C src -j"$(nproc)"
  quietly make -C src install
  touch installed
}

case $1 in
headers | daemon) "$1" ;;
*) fail "say headers or daemon; the top of this file explains them" ;;
esac
