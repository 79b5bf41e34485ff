#!/bin/sh
# Runs the named fuzz targets, or all of them, one at a time for FUZZ_SECONDS each.
# Needs cargo-fuzz, a C++ compiler and openssl. Corpora and findings stay under target/fuzz.
set -eu
cd "$(dirname "$0")/.."

if ! command -v cargo-fuzz >/dev/null; then
    echo "cargo-fuzz is missing; 'make fuzz' installs it" >&2
    exit 1
fi
work=$PWD/target/fuzz

# The parsers are safe Rust, so they need no sanitizer, and stable Rust will do.
fuzz() {
    command=$1
    shift
    cargo fuzz "$command" --fuzz-dir tests/fuzz/.package --target-dir "$work" --features fuzz \
        --sanitizer none --codegen-units 16 "$@"
}

# Made here, so that the repository holds no private key.
seed_credentials() (
    cd "$1"
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -subj /CN=sae \
        -keyout key -out cert
    cat cert key >plain.pem
    { openssl x509 -in cert -outform DER; openssl ec -in key -outform DER; } >plain.der
    { cat cert; openssl ec -in key -aes128 -passout pass:word; } >traditional.pem
    {
        openssl x509 -in cert -outform DER
        openssl pkcs8 -topk8 -in key -iter 1 -passout pass:word -outform DER
    } >encrypted.der
    openssl pkcs12 -export -in cert -inkey key -iter 1 -passout pass:word -out archive.p12
    printf 'https://[::1]:8443/kms/api/v1/keys' >address
)

# shellcheck disable=SC2046 # The names have no spaces.
[ $# -gt 0 ] || set -- $(cargo fuzz list --fuzz-dir tests/fuzz/.package)
fuzz build
for target; do
    corpus=$work/corpus/$target
    mkdir -p "$corpus"
    [ ! -d "tests/fuzz/seeds/$target" ] || cp "tests/fuzz/seeds/$target"/* "$corpus"
    [ "$target" != credentials ] || seed_credentials "$corpus"
    echo "Fuzzing $target"
    fuzz run "$target" "$corpus" -- -max_total_time="${FUZZ_SECONDS:-30}" -timeout=10 \
        -max_len=10000 -len_control=20 -artifact_prefix="$work/$target-" -verbosity=0 -print_final_stats=1
done
