#!/bin/sh
curl --fail --silent --show-error --cacert ca.pem https://localhost:8443/ \
    --tlsv1.3 --curves qkd_x25519mlkem768
