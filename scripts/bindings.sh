#!/usr/bin/env bash
# Writes the provider ABI's constants and types from the system's OpenSSL headers.
# With --check, compares them with the checked-in copy instead.
#
# The copy is made on Debian 12: bindgen 0.60, and the headers of OpenSSL 3.0, the oldest we load in.
set -euo pipefail
cd "$(dirname "$0")/../provider/src/abi"

any() { local IFS='|'; echo "($*)"; }

functions=$(any \
  'core_(get_params|get_libctx|new_error|set_error_debug)' \
  'provider_(teardown|gettable_params|get_params|query_operation|get_reason_strings|get_capabilities)' \
  'keymgmt_(new|free|dup|has|match|(im|ex)port(_types)?|[gs]et(table)?_params)' \
  'keymgmt_gen(_init|_cleanup|_set_template|_set(table)?_params)?' \
  'kem_(newctx|freectx|dupctx|(en|de)capsulate(_init)?)' \
  'kdf_(newctx|freectx|derive)')
constants=$(any \
  "OSSL_FUNC_${functions^^}" OSSL_FUNC_CORE_VSET_ERROR 'OSSL_OP_(KDF|KEM|KEYMGMT)' \
  'OSSL_KEYMGMT_SELECT_(PRIVATE_KEY|PUBLIC_KEY|KEYPAIR)' \
  'OSSL_PARAM_((UNSIGNED_)?INTEGER|UTF8_(STRING|PTR)|OCTET_STRING)' \
  'OSSL_PROV_PARAM_(NAME|VERSION|BUILDINFO|STATUS)' \
  'OSSL_PKEY_PARAM_(BITS|SECURITY_BITS|MAX_SIZE|GROUP_NAME|PUB_KEY|ENCODED_PUBLIC_KEY)' \
  'OSSL_CAPABILITY_TLS_GROUP_.*' TLS1_3_VERSION)

fresh=$(
  bindgen wrapper.h --no-layout-tests --no-doc-comments --size_t-is-usize --no-rustfmt-bindings \
    --ctypes-prefix ::std::ffi --allowlist-var "$constants" \
    --allowlist-type "$(any "OSSL_FUNC_${functions}_fn" '(ASYNC_(get|pause|WAIT)|EVP|OSSL_PROVIDER)_.*_fn' OSSL_provider_init_fn)" |
    rustfmt --edition 2024
)

if [[ ${1-} != --check ]]; then
  echo "$fresh" >bindings.rs
elif ! diff -u bindings.rs - <<<"$fresh"; then
  echo "The checked-in bindings differ from a fresh run. Run scripts/bindings.sh." >&2
  exit 1
fi
