#!/bin/sh
if ! OPENSSL_CONF=/dev/null curl --version | grep -q ' OpenSSL/'; then
    echo "this curl does not use OpenSSL, and would ignore --curves" >&2
    exit 1
fi
curl --fail --silent --show-error --cacert ca.pem https://localhost:8443/ \
    --tlsv1.3 --curves qkd_x25519mlkem768
