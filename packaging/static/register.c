#include <openssl/provider.h>

#include "qkdkem.h"

int qkdkem_register(OSSL_LIB_CTX *libctx)
{
    return OSSL_PROVIDER_add_builtin(libctx, "qkdkem", qkdkem_provider_init)
        && OSSL_PROVIDER_add_builtin(libctx, QKDKEM_LOCKED_NAME, qkdkem_provider_init);
}
