#!/bin/sh
exec openssl s_server -accept 127.0.0.1:8443 -cert server.pem -key server.key -www \
    -tls1_3 -groups qkd_x25519mlkem768
