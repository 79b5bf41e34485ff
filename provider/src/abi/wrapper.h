/* The input of scripts/bindings.sh. */

#include <openssl/async.h>
#include <openssl/core_dispatch.h>
#include <openssl/core_names.h>
#include <openssl/prov_ssl.h>

/* These are looked up at run time, so only their types are wanted. */
typedef __typeof__(ASYNC_get_current_job) ASYNC_get_current_job_fn;
typedef __typeof__(ASYNC_get_wait_ctx) ASYNC_get_wait_ctx_fn;
typedef __typeof__(ASYNC_pause_job) ASYNC_pause_job_fn;
typedef __typeof__(ASYNC_WAIT_CTX_get_fd) ASYNC_WAIT_CTX_get_fd_fn;
typedef __typeof__(ASYNC_WAIT_CTX_set_wait_fd) ASYNC_WAIT_CTX_set_wait_fd_fn;
