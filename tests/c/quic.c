/*
 * A QUIC server for one connection, on OpenSSL 3.5 or later. It prints its loopback port, and then
 * the group of the handshake.
 *
 * usage: quic CERT KEY
 */
#include <arpa/inet.h>
#include <openssl/err.h>
#include <openssl/quic.h>
#include <openssl/ssl.h>
#include <stdlib.h>

#define REQUIRE(condition) ((condition) ? (void)0 : (ERR_print_errors_fp(stderr), exit(1)))

static int take_first_protocol(SSL *ssl, const unsigned char **chosen, unsigned char *chosen_len,
                               const unsigned char *offered, unsigned int offered_len, void *data)
{
    *chosen = offered + 1;
    *chosen_len = offered[0];
    return SSL_TLSEXT_ERR_OK;
}

int main(int argc, char **argv)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t len = sizeof address;
    int fd = socket(AF_INET, SOCK_DGRAM | SOCK_NONBLOCK, 0);
    SSL_CTX *ctx = SSL_CTX_new(OSSL_QUIC_server_method());
    SSL *listener, *connection;
    char byte;

    setvbuf(stdout, NULL, _IOLBF, 0);
    REQUIRE(argc == 3 && ctx && SSL_CTX_use_certificate_chain_file(ctx, argv[1]));
    REQUIRE(SSL_CTX_use_PrivateKey_file(ctx, argv[2], SSL_FILETYPE_PEM));
    SSL_CTX_set_alpn_select_cb(ctx, take_first_protocol, NULL);
    REQUIRE(bind(fd, (struct sockaddr *)&address, len) == 0);
    REQUIRE(getsockname(fd, (struct sockaddr *)&address, &len) == 0);
    REQUIRE((listener = SSL_new_listener(ctx, 0)) && SSL_set_fd(listener, fd) && SSL_listen(listener));
    printf("ACCEPT 127.0.0.1:%d\n", ntohs(address.sin_port));
    REQUIRE((connection = SSL_accept_connection(listener, 0)) && SSL_read(connection, &byte, 1) == 1);
    printf("read %c in %s\n", byte, SSL_get0_group_name(connection));
    return 0;
}
