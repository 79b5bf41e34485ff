#!/bin/sh
# libpq cannot name a group, so openssl.cnf has to, and OpenSSL ignores a missing or faulty one.
if ! openssl list -providers | grep -q qkdkem; then
    echo "set OPENSSL_CONF to the openssl.cnf that qkdkem init wrote" >&2
    exit 1
fi
# With the default sslmode, libpq retries in plaintext when the handshake fails.
exec psql "host=localhost port=5432 sslmode=verify-full sslrootcert=ca.pem
    ssl_min_protocol_version=TLSv1.3 gssencmode=disable" "$@"
