/*
 * Loads the module into two library contexts, makes handshakes between them in memory, and
 * unloads it, again and again. It is in C so that Valgrind sees nothing but OpenSSL and the module.
 *
 * usage: cycles CLIENT_CNF SERVER_CNF CERT KEY CYCLES HANDSHAKES GROUP...
 * It prints how many handshakes finished.
 */

#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>

#include <openssl/err.h>
#include <openssl/provider.h>
#include <openssl/ssl.h>

#define REQUIRE(condition) require(!!(condition), #condition)

enum ending { FINISHED, ABANDONED, DAMAGED };

static void require(int holds, const char *what)
{
    if (!holds) {
        fprintf(stderr, "failed: %s\n", what);
        ERR_print_errors_fp(stderr);
        exit(1);
    }
}

static int count_entries(const char *path)
{
    DIR *dir = opendir(path);
    int count = 0;

    REQUIRE(dir);
    while (readdir(dir))
        count++;
    closedir(dir);
    return count;
}

static OSSL_LIB_CTX *load(const char *cnf)
{
    OSSL_LIB_CTX *library = OSSL_LIB_CTX_new();

    REQUIRE(library && OSSL_LIB_CTX_load_config(library, cnf));
    REQUIRE(OSSL_PROVIDER_available(library, "qkdkem") || OSSL_PROVIDER_available(library, "00-qkdkem"));
    return library;
}

static SSL_CTX *context(OSSL_LIB_CTX *library, const char *group)
{
    SSL_CTX *ctx = SSL_CTX_new_ex(library, NULL, TLS_method());

    REQUIRE(ctx && SSL_CTX_set_min_proto_version(ctx, TLS1_3_VERSION));
    REQUIRE(SSL_CTX_set1_groups_list(ctx, group));
    return ctx;
}

/* Returns whether both ends finished. */
static int handshake(SSL_CTX *client_ctx, SSL_CTX *server_ctx, enum ending ending)
{
    SSL *client = SSL_new(client_ctx), *server = SSL_new(server_ctx);
    BIO *client_end, *server_end;
    int finished = 0;

    REQUIRE(client && server && BIO_new_bio_pair(&client_end, 1 << 16, &server_end, 1 << 16));
    SSL_set_bio(client, client_end, client_end);
    SSL_set_bio(server, server_end, server_end);
    SSL_connect(client);
    if (ending == DAMAGED) {
        /* The hello is mostly its share, and these bytes are in no valid ML-KEM key. */
        char *hello;
        int len = BIO_nread0(server_end, &hello);

        for (int i = 0; i < 8 && len > 0; i++)
            hello[len - 400 + i] = (char)0xff;
    }
    if (ending != ABANDONED && !ERR_peek_error()) {
        SSL_accept(server);
        finished = !ERR_peek_error() && SSL_connect(client) == 1 && SSL_accept(server) == 1;
    }
    ERR_clear_error();
    SSL_free(client);
    SSL_free(server);
    return finished;
}

/* The calls that libssl never makes: copies, export, and a context that outlives its key. */
static void use_a_key(OSSL_LIB_CTX *library, const char *group)
{
    EVP_PKEY_CTX *maker = EVP_PKEY_CTX_new_from_name(library, group, NULL), *user;
    EVP_PKEY *key = NULL, *copy = NULL;
    OSSL_PARAM *share = NULL;
    unsigned char secret[256], short_share[1] = { 0 };
    size_t len = sizeof secret;

    REQUIRE(maker && EVP_PKEY_keygen_init(maker) == 1);
    if (EVP_PKEY_generate(maker, &key) == 1) {
        REQUIRE(EVP_PKEY_todata(key, EVP_PKEY_PUBLIC_KEY, &share) && EVP_PKEY_fromdata_init(maker));
        REQUIRE(EVP_PKEY_fromdata(maker, &copy, EVP_PKEY_PUBLIC_KEY, share) == 1);
        REQUIRE(EVP_PKEY_eq(key, copy) == 1);
        EVP_PKEY_free(copy);
        REQUIRE((copy = EVP_PKEY_dup(key)) && (user = EVP_PKEY_CTX_new_from_pkey(library, copy, NULL)));
        REQUIRE(EVP_PKEY_decapsulate_init(user, NULL) == 1);
        EVP_PKEY_free(key);
        EVP_PKEY_free(copy);
        REQUIRE(EVP_PKEY_decapsulate(user, secret, &len, short_share, sizeof short_share) != 1);
        EVP_PKEY_CTX_free(user);
        OSSL_PARAM_free(share);
    }
    ERR_clear_error();
    EVP_PKEY_CTX_free(maker);
}

int main(int argc, char **argv)
{
    int finished = 0, descriptors = count_entries("/proc/self/fd");

    REQUIRE(argc > 7 && OPENSSL_init_ssl(OPENSSL_INIT_NO_LOAD_CONFIG, NULL));
    for (int cycle = 0; cycle < atoi(argv[5]); cycle++) {
        const char *group = argv[7 + cycle % (argc - 7)];
        OSSL_LIB_CTX *near = load(argv[1]), *far = load(argv[2]);
        SSL_CTX *client = context(near, group), *server = context(far, group);

        REQUIRE(SSL_CTX_use_certificate_chain_file(server, argv[3]));
        REQUIRE(SSL_CTX_use_PrivateKey_file(server, argv[4], SSL_FILETYPE_PEM));
        for (int i = 0; i < atoi(argv[6]); i++)
            finished += handshake(client, server, FINISHED);
        REQUIRE(!handshake(client, server, ABANDONED) && !handshake(client, server, DAMAGED));
        use_a_key(near, group);

        SSL_CTX_free(client);
        SSL_CTX_free(server);
        OSSL_LIB_CTX_free(near);
        OSSL_LIB_CTX_free(far);
        REQUIRE(count_entries("/proc/self/fd") == descriptors);
        fprintf(stderr, "cycle %d done\n", cycle);
    }
    printf("finished %d\n", finished);
    return 0;
}
