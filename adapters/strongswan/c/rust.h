/* What ../src/ffi.rs defines. No pointer may be null unless its comment says so. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct qkdkem_t qkdkem_t;
/* One thread at a time may use an exchange. It may outlive its qkdkem_t. */
typedef struct qkdkem_exchange_t qkdkem_exchange_t;

/* Those that an exchange returns are lent until the next call on it. */
typedef struct {
    uint8_t *ptr;
    size_t len;
} qkdkem_bytes_t;

/* Returns false past the last keyword. */
bool qkdkem_keyword(size_t index, const char **name, uint16_t *id);

/* With a null config, the settings are found as the provider finds them. May return null. */
qkdkem_t *qkdkem_open(const char *config, const char *const *only_peers, size_t count,
                      void (*log)(const char *line));
void qkdkem_close(qkdkem_t *qkdkem);

/* Returns null for an unknown method. The calls that return false have logged why. */
qkdkem_exchange_t *qkdkem_exchange_new(const qkdkem_t *qkdkem, uint16_t id);
/* Without a key, this logs why, and returns a payload that the responder refuses. */
qkdkem_bytes_t qkdkem_exchange_payload(qkdkem_exchange_t *exchange);
bool qkdkem_exchange_receive(qkdkem_exchange_t *exchange, qkdkem_bytes_t payload);
bool qkdkem_exchange_secret(qkdkem_exchange_t *exchange, qkdkem_bytes_t *out);
void qkdkem_exchange_free(qkdkem_exchange_t *exchange);
