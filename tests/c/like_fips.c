/* A stand-in for the FIPS provider: the default provider's algorithms with the property fips=yes,
 * and without the Brainpool groups. */

#include <openssl/core_dispatch.h>
#include <openssl/core_names.h>
#include <openssl/params.h>
#include <openssl/provider.h>
#include <stdio.h>
#include <string.h>

enum { OPERATIONS = 32, ALGORITHMS = 256, PROPERTIES = 128 };

static OSSL_PROVIDER *inner;

static const OSSL_ALGORITHM *query(void *context, int operation, int *no_store) {
    static OSSL_ALGORITHM tables[OPERATIONS][ALGORITHMS];
    static char properties[OPERATIONS][ALGORITHMS][PROPERTIES];
    const OSSL_ALGORITHM *from = OSSL_PROVIDER_query_operation(inner, operation, no_store);
    if (from == NULL || operation >= OPERATIONS)
        return NULL;
    for (int i = 0; from[i].algorithm_names != NULL && i < ALGORITHMS - 1; i++) {
        /* Decoders have further properties, which say what they read. */
        const char *input = strstr(from[i].property_definition, ",input=");
        snprintf(properties[operation][i], PROPERTIES, "provider=like_fips,fips=yes%s", input ? input : "");
        tables[operation][i] = from[i];
        tables[operation][i].property_definition = properties[operation][i];
    }
    return tables[operation];
}

struct caller {
    OSSL_CALLBACK *callback;
    void *argument;
};

static int unless_brainpool(const OSSL_PARAM group[], void *argument) {
    const struct caller *caller = argument;
    const OSSL_PARAM *name = OSSL_PARAM_locate_const(group, OSSL_CAPABILITY_TLS_GROUP_NAME);
    if (name != NULL && strstr(name->data, "brainpool") != NULL)
        return 1;
    return caller->callback(group, caller->argument);
}

static int capabilities(void *context, const char *name, OSSL_CALLBACK *callback, void *argument) {
    struct caller caller = {callback, argument};
    return OSSL_PROVIDER_get_capabilities(inner, name, unless_brainpool, &caller);
}

int OSSL_provider_init(const OSSL_CORE_HANDLE *core, const OSSL_DISPATCH *in, const OSSL_DISPATCH **out,
                       void **context) {
    static const OSSL_DISPATCH functions[] = {
        {OSSL_FUNC_PROVIDER_QUERY_OPERATION, (void (*)(void))query},
        {OSSL_FUNC_PROVIDER_GET_CAPABILITIES, (void (*)(void))capabilities},
        {0, NULL},
    };
    inner = OSSL_PROVIDER_load(OSSL_LIB_CTX_new(), "default");
    if (inner == NULL)
        return 0;
    *out = functions;
    *context = OSSL_PROVIDER_get0_provider_ctx(inner);
    return 1;
}
