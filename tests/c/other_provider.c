/* A provider with a TLS group that no version of OpenSSL has. It cannot make keys. */

#include <string.h>

#include <openssl/core_dispatch.h>
#include <openssl/core_names.h>
#include <openssl/params.h>

static void nothing(void) {}

static const OSSL_DISPATCH manager[] = {
    { OSSL_FUNC_KEYMGMT_NEW, nothing }, { OSSL_FUNC_KEYMGMT_FREE, nothing },
    { OSSL_FUNC_KEYMGMT_HAS, nothing }, { 0 },
};
static const OSSL_ALGORITHM managers[] = { { "novel", "provider=other", manager }, { 0 } };

static const OSSL_ALGORITHM *query(void *context, int operation, int *no_store)
{
    *no_store = 0;
    return operation == OSSL_OP_KEYMGMT ? managers : NULL;
}

static int capabilities(void *context, const char *name, OSSL_CALLBACK *callback, void *argument)
{
    static unsigned id = 0x6399, bits = 192;
    static int any = 0;
    static const OSSL_PARAM group[] = {
        OSSL_PARAM_utf8_string(OSSL_CAPABILITY_TLS_GROUP_NAME, "novel", 6),
        OSSL_PARAM_utf8_string(OSSL_CAPABILITY_TLS_GROUP_NAME_INTERNAL, "novel", 6),
        OSSL_PARAM_utf8_string(OSSL_CAPABILITY_TLS_GROUP_ALG, "novel", 6),
        OSSL_PARAM_uint(OSSL_CAPABILITY_TLS_GROUP_ID, &id),
        OSSL_PARAM_uint(OSSL_CAPABILITY_TLS_GROUP_SECURITY_BITS, &bits),
        OSSL_PARAM_int(OSSL_CAPABILITY_TLS_GROUP_MIN_TLS, &any),
        OSSL_PARAM_int(OSSL_CAPABILITY_TLS_GROUP_MAX_TLS, &any),
        OSSL_PARAM_int(OSSL_CAPABILITY_TLS_GROUP_MIN_DTLS, &any),
        OSSL_PARAM_int(OSSL_CAPABILITY_TLS_GROUP_MAX_DTLS, &any),
        OSSL_PARAM_END,
    };
    return strcmp(name, "TLS-GROUP") != 0 || callback(group, argument);
}

int OSSL_provider_init(const OSSL_CORE_HANDLE *handle, const OSSL_DISPATCH *in,
                       const OSSL_DISPATCH **out, void **context)
{
    static const OSSL_DISPATCH functions[] = {
        { OSSL_FUNC_PROVIDER_QUERY_OPERATION, (void (*)(void))query },
        { OSSL_FUNC_PROVIDER_GET_CAPABILITIES, (void (*)(void))capabilities },
        { 0 },
    };
    *out = functions;
    *context = (void *)functions;
    return 1;
}
