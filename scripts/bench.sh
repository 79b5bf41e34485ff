#!/usr/bin/env bash
# Runs `qkdkem bench` and makes the report. `make bench` builds the command and calls this.
#
#   scripts/bench.sh PROGRAM DIRECTORY [OPTION or SUITE]...
#
# It runs on the OpenSSL, nginx and curl in $QKDKEM_BENCH_PREFIX: by default the OpenSSL 3.5 that
# `scripts/setup.sh bench` installs. Set it to nothing to use the system's.
set -euo pipefail
if (($# < 2)); then
  echo "usage: $0 PROGRAM DIRECTORY [OPTION or SUITE]..." >&2
  exit 2
fi
program=$1 out=$2
shift 2
cache=${QKDKEM_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/qkdkem}
prefix=${QKDKEM_BENCH_PREFIX-$cache/openssl-3.5}

environment=("PATH=$PATH:/usr/sbin")
if [[ -n $prefix && -e $prefix/lib/libssl.so.3 ]]; then
  # It has the soname of the system's libssl, so the same binary runs on it.
  environment=("PATH=$prefix/sbin:$prefix/bin:$PATH:/usr/sbin" "LD_LIBRARY_PATH=$prefix/lib")
elif [[ -n ${QKDKEM_BENCH_PREFIX-} ]]; then
  echo "bench: $prefix has no lib/libssl.so.3; correct QKDKEM_BENCH_PREFIX" >&2
  exit 2
fi

started=$(mktemp)
trap 'rm -f "$started"' EXIT
status=0
env "${environment[@]}" "$program" bench --out "$out" "$@" || status=$?
# Failed samples belong in the report. A run that never began has none.
if [[ $out/environment.json -nt $started ]]; then
  "$cache/venv/bin/python" "$(dirname "$0")/report/report.py" "$out"
fi
exit "$status"
