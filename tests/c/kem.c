/*
 * A host program that a test steers. It reads one call a line, as "TAG CALL ARGUMENT...", and
 * answers "TAG RESULT..." or "TAG error REASON". Bytes are in hexadecimal.
 *
 *   load CNF                 makes a library context, and a TLS context in it
 *   unload                   frees them
 *   keygen KEM               makes the key pair, and gives its public key
 *   encapsulate KEM PUBLIC   gives a ciphertext and a secret
 *   sizes KEM PUBLIC         asks only for their sizes
 *   decapsulate CIPHERTEXT   gives the key pair's secret
 *   spawn KEM PUBLIC         encapsulates on another thread, which answers
 *   fork                     the child takes the calls that follow, until its exit
 *   exit                     returns from main with everything still loaded
 */
#include <openssl/core_names.h>
#include <openssl/err.h>
#include <openssl/evp.h>
#include <openssl/ssl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define ROOM 32768

struct call {
    char *tag, *name, *first, *second;
};

static OSSL_LIB_CTX *library;
static SSL_CTX *tls;
static EVP_PKEY *pair;

static void print_hex(const unsigned char *bytes, size_t len)
{
    putchar(' ');
    for (size_t i = 0; i < len; i++)
        printf("%02x", bytes[i]);
}

static void answer(const struct call *call, int ok, const unsigned char *one, size_t one_len,
                   const unsigned char *two, size_t two_len)
{
    flockfile(stdout);
    printf("%s", call->tag);
    if (!ok)
        printf(" error %s", ERR_reason_error_string(ERR_peek_error()));
    else if (ERR_peek_error() != 0)
        printf(" error left on the queue after a success");
    else {
        print_hex(one, one_len);
        print_hex(two, two_len);
    }
    putchar('\n');
    fflush(stdout);
    funlockfile(stdout);
    ERR_clear_error();
}

static void done(const struct call *call, int ok)
{
    answer(call, ok, NULL, 0, NULL, 0);
}

static void keygen(const struct call *call)
{
    unsigned char *public = NULL;
    EVP_PKEY_CTX *context = EVP_PKEY_CTX_new_from_name(library, call->first, NULL);

    EVP_PKEY_free(pair);
    pair = NULL;
    int ok = context && EVP_PKEY_keygen_init(context) == 1 && EVP_PKEY_keygen(context, &pair) == 1;
    size_t len = ok ? EVP_PKEY_get1_encoded_public_key(pair, &public) : 0;
    answer(call, len > 0, public, len, NULL, 0);
    OPENSSL_free(public);
    EVP_PKEY_CTX_free(context);
}

static EVP_PKEY *import(const char *kem, const char *hex)
{
    long len = 0;
    unsigned char *public = OPENSSL_hexstr2buf(hex, &len);
    OSSL_PARAM params[] = {OSSL_PARAM_octet_string(OSSL_PKEY_PARAM_PUB_KEY, public, len), OSSL_PARAM_END};
    EVP_PKEY_CTX *context = EVP_PKEY_CTX_new_from_name(library, kem, NULL);
    EVP_PKEY *key = NULL;

    if (context && EVP_PKEY_fromdata_init(context) == 1)
        EVP_PKEY_fromdata(context, &key, EVP_PKEY_PUBLIC_KEY, params);
    EVP_PKEY_CTX_free(context);
    OPENSSL_free(public);
    return key;
}

static void *encapsulate(void *argument)
{
    const struct call *call = argument;
    unsigned char ciphertext[ROOM], secret[ROOM];
    size_t ciphertext_len = 0, secret_len = 0;
    EVP_PKEY *key = import(call->first, call->second);
    EVP_PKEY_CTX *context = key ? EVP_PKEY_CTX_new_from_pkey(library, key, NULL) : NULL;

    int ok = context && EVP_PKEY_encapsulate_init(context, NULL) == 1 &&
             EVP_PKEY_encapsulate(context, NULL, &ciphertext_len, NULL, &secret_len) == 1 &&
             ciphertext_len <= ROOM && secret_len <= ROOM;
    if (strcmp(call->name, "sizes") == 0)
        ciphertext_len = secret_len = 0;
    else
        ok = ok && EVP_PKEY_encapsulate(context, ciphertext, &ciphertext_len, secret, &secret_len) == 1;
    EVP_PKEY_CTX_free(context);
    EVP_PKEY_free(key);
    answer(call, ok, ciphertext, ciphertext_len, secret, secret_len);
    return NULL;
}

static void decapsulate(const struct call *call)
{
    long len = 0;
    unsigned char secret[ROOM], *ciphertext = OPENSSL_hexstr2buf(call->first, &len);
    size_t secret_len = 0;
    EVP_PKEY_CTX *context = EVP_PKEY_CTX_new_from_pkey(library, pair, NULL);

    int ok = context && EVP_PKEY_decapsulate_init(context, NULL) == 1 &&
             EVP_PKEY_decapsulate(context, NULL, &secret_len, ciphertext, len) == 1 && secret_len <= ROOM &&
             EVP_PKEY_decapsulate(context, secret, &secret_len, ciphertext, len) == 1;
    answer(call, ok, secret, secret_len, NULL, 0);
    EVP_PKEY_CTX_free(context);
    OPENSSL_free(ciphertext);
}

static void load(const struct call *call)
{
    library = OSSL_LIB_CTX_new();
    int ok = OSSL_LIB_CTX_load_config(library, call->first) == 1 &&
             (tls = SSL_CTX_new_ex(library, NULL, TLS_method())) != NULL;
    /* Some versions leave their own search for optional algorithms on the queue. */
    if (ok)
        ERR_clear_error();
    done(call, ok);
}

static void unload(const struct call *call)
{
    EVP_PKEY_free(pair);
    pair = NULL;
    SSL_CTX_free(tls);
    OSSL_LIB_CTX_free(library);
    done(call, 1);
}

static void fork_and_wait(const struct call *call)
{
    int status;
    pid_t child = fork();

    if (child == 0)
        done(call, 1);
    else if (waitpid(child, &status, 0) != child || status != 0)
        abort();
}

int main(void)
{
    /* So that a child reads no line that is meant for its parent. */
    setvbuf(stdin, NULL, _IONBF, 0);
    for (;;) {
        /* Never freed: a spawned thread may still be reading them. */
        struct call *call = malloc(sizeof *call);
        char *line = NULL;
        size_t room = 0;
        pthread_t thread;

        if (getline(&line, &room, stdin) < 0)
            return 1;
        call->tag = strtok(line, " \n");
        call->name = strtok(NULL, " \n");
        call->first = strtok(NULL, " \n");
        call->second = strtok(NULL, " \n");

        if (strcmp(call->name, "load") == 0)
            load(call);
        else if (strcmp(call->name, "unload") == 0)
            unload(call);
        else if (strcmp(call->name, "keygen") == 0)
            keygen(call);
        else if (strcmp(call->name, "encapsulate") == 0 || strcmp(call->name, "sizes") == 0)
            encapsulate(call);
        else if (strcmp(call->name, "decapsulate") == 0)
            decapsulate(call);
        else if (strcmp(call->name, "spawn") == 0)
            pthread_create(&thread, NULL, encapsulate, call);
        else if (strcmp(call->name, "fork") == 0)
            fork_and_wait(call);
        else
            return strcmp(call->name, "exit") != 0;
    }
}
