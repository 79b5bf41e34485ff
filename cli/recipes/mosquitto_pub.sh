#!/bin/sh
# Mosquitto cannot name a group, so openssl.cnf has to, and OpenSSL ignores a missing or faulty one.
if ! openssl list -providers | grep -q qkdkem; then
    echo "set OPENSSL_CONF to the openssl.cnf that qkdkem init wrote" >&2
    exit 1
fi
exec mosquitto_pub -h localhost -p 8883 --tls-version tlsv1.3 \
    --cafile ca.pem --cert server.pem --key server.key "$@"
