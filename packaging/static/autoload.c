/* Linked only if something asks for qkdkem_autoload, as the flags in qkdkem.pc do. */

#include <openssl/crypto.h>
#include <openssl/provider.h>

#include "qkdkem.h"

void qkdkem_autoload(void);

/*
 * openssl.cnf is read first, so a section there can still name the settings, or lock. If this fails,
 * the program does not find the groups that it was told to use, and says so.
 */
__attribute__((constructor)) void qkdkem_autoload(void)
{
    const int keep_default_provider = 1;

    if (!qkdkem_register(NULL))
        return;
    OPENSSL_init_crypto(OPENSSL_INIT_LOAD_CONFIG, NULL);
    if (!OSSL_PROVIDER_available(NULL, QKDKEM_LOCKED_NAME))
        OSSL_PROVIDER_try_load(NULL, "qkdkem", keep_default_provider);
}
