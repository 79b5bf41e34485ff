/* A client that registers the linked-in provider by itself. Usage: explicit HOST:PORT CAFILE */

#include <openssl/err.h>
#include <openssl/provider.h>
#include <openssl/ssl.h>
#include <qkdkem.h>

#define CHECK(condition)                                    \
    if (!(condition)) {                                     \
        fprintf(stderr, "this failed: %s\n", #condition);   \
        ERR_print_errors_fp(stderr);                        \
        return 1;                                           \
    }

int main(int argc, char **argv)
{
    OSSL_LIB_CTX *libctx = OSSL_LIB_CTX_new();
    SSL_CTX *ctx;
    BIO *bio;

    CHECK(argc == 3 && libctx != NULL);
    CHECK(!OSSL_PROVIDER_available(NULL, "qkdkem"));
    CHECK(qkdkem_register(libctx) && OSSL_PROVIDER_try_load(libctx, "qkdkem", 1));
    CHECK((ctx = SSL_CTX_new_ex(libctx, NULL, TLS_client_method())) != NULL);
    CHECK(SSL_CTX_set_min_proto_version(ctx, TLS1_3_VERSION));
    CHECK(SSL_CTX_set1_groups_list(ctx, "qkd_x25519mlkem768"));
    CHECK(SSL_CTX_load_verify_file(ctx, argv[2]));
    SSL_CTX_set_verify(ctx, SSL_VERIFY_PEER, NULL);
    CHECK((bio = BIO_new_ssl_connect(ctx)) != NULL);
    CHECK(BIO_set_conn_hostname(bio, argv[1]) == 1 && BIO_do_handshake(bio) == 1);
    BIO_free_all(bio);
    SSL_CTX_free(ctx);
    OSSL_LIB_CTX_free(libctx);
    return 0;
}
