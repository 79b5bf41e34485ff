/* The qkdkem provider, for programs that link it in. Link with -lqkdkem -lcrypto -lm. */

#ifndef QKDKEM_H
#define QKDKEM_H

#include <openssl/core.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The provider's name in an openssl.cnf that locks. Elsewhere it is "qkdkem". */
#define QKDKEM_LOCKED_NAME "00-qkdkem"

/* The provider's entry point, for OSSL_PROVIDER_add_builtin() under the name "qkdkem". */
OSSL_provider_init_fn qkdkem_provider_init;

/*
 * Makes the provider known to a library context (NULL for the default one) under both names, without
 * activating it. An openssl.cnf that is read later, or OSSL_PROVIDER_try_load(libctx, "qkdkem", 1),
 * then finds it without a module file. Returns 1, or 0 with an error on OpenSSL's queue.
 */
int qkdkem_register(OSSL_LIB_CTX *libctx);

#ifdef __cplusplus
}
#endif

#endif
