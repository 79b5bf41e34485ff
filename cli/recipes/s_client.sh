#!/bin/sh
printf 'GET / HTTP/1.0\r\n\r\n' |
    openssl s_client -connect 127.0.0.1:8443 -brief -ign_eof -ignore_unexpected_eof \
        -CAfile ca.pem -verify_hostname localhost -verify_return_error \
        -tls1_3 -groups qkd_x25519mlkem768
