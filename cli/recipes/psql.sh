#!/bin/sh
# libpq cannot name a group, so openssl.cnf has to, and OpenSSL ignores a missing or faulty one.
if ! openssl list -providers | grep -q qkdkem; then
    echo "set OPENSSL_CONF to the openssl.cnf that qkdkem init wrote" >&2
    exit 1
fi
# With the default sslmode, libpq retries in plaintext when the handshake fails.
export PGSSLMODE=verify-full PGSSLROOTCERT=ca.pem PGSSLMINPROTOCOLVERSION=TLSv1.3 PGGSSENCMODE=disable
export PGHOST=localhost PGPORT=5432
exec psql "$@"
