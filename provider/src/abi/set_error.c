/* OpenSSL takes an error's text only through a va_list, which stable Rust cannot make. */

#include <stdarg.h>
#include <stdint.h>

typedef void vset_error_fn(const void *handle, uint32_t reason, const char *format, va_list args);

void qkdkem_set_error(void (*vset_error)(void), const void *handle, uint32_t reason,
                      const char *format, ...)
{
    va_list args;

    va_start(args, format);
    ((vset_error_fn *)vset_error)(handle, reason, format, args);
    va_end(args);
}
