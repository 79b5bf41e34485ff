/* The input of scripts/bindings.sh. */

#include <openssl/async.h>
#include <openssl/core_dispatch.h>
#include <openssl/core_names.h>
#include <openssl/evp.h>
#include <openssl/prov_ssl.h>
#include <openssl/provider.h>

/* These are looked up at run time, so only their types are wanted. */
typedef __typeof__(ASYNC_get_current_job) ASYNC_get_current_job_fn;
typedef __typeof__(ASYNC_get_wait_ctx) ASYNC_get_wait_ctx_fn;
typedef __typeof__(ASYNC_pause_job) ASYNC_pause_job_fn;
typedef __typeof__(ASYNC_WAIT_CTX_get_fd) ASYNC_WAIT_CTX_get_fd_fn;
typedef __typeof__(ASYNC_WAIT_CTX_set_wait_fd) ASYNC_WAIT_CTX_set_wait_fd_fn;
typedef __typeof__(EVP_set_default_properties) EVP_set_default_properties_fn;
typedef __typeof__(OSSL_PROVIDER_load) OSSL_PROVIDER_load_fn;
typedef __typeof__(OSSL_PROVIDER_unload) OSSL_PROVIDER_unload_fn;
typedef __typeof__(OSSL_PROVIDER_do_all) OSSL_PROVIDER_do_all_fn;
typedef __typeof__(OSSL_PROVIDER_get_capabilities) OSSL_PROVIDER_get_capabilities_fn;
typedef __typeof__(OSSL_PROVIDER_get0_name) OSSL_PROVIDER_get0_name_fn;
typedef __typeof__(OSSL_PROVIDER_get0_provider_ctx) OSSL_PROVIDER_get0_provider_ctx_fn;
