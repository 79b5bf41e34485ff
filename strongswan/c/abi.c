/* strongSwan has no stable ABI, and before 6.0.3 loads any plugin. So the plugin checks the daemon. */

#include "abi.h"

#include <link.h>

#include <library.h>
#include <crypto/crypto_tester.h>

/* No library or function tells the version. Each daemon has it in the line that it logs at start. */
static const char BANNER[] = "(strongSwan ";
#define VERSION_SIZE 32

static int read_version(struct dl_phdr_info *program, size_t size, void *version)
{
    for (int i = 0; i < program->dlpi_phnum; i++) {
        const ElfW(Phdr) *segment = &program->dlpi_phdr[i];
        if (segment->p_type != PT_LOAD || !(segment->p_flags & PF_R))
            continue;
        const char *start = (const char *)(program->dlpi_addr + segment->p_vaddr);
        const char *banner = memmem(start, segment->p_filesz, BANNER, strlen(BANNER));
        if (banner) {
            const char *text = banner + strlen(BANNER);
            snprintf(version, VERSION_SIZE, "%.*s", (int)strcspn(text, ",)"), text);
            break;
        }
    }
    /* The program is the first object, and the libraries do not matter. */
    return 1;
}

static bool was_constructed;

static key_exchange_t *note_construction(key_exchange_method_t method, ...)
{
    was_constructed = true;
    return NULL;
}

static void discard(debug_t group, level_t level, char *format, ...) {}

/*
 * From 6.0.2, --without-testable-ke takes the seed function out of the middle of key_exchange_t.
 * Only such a daemon tries to run a method for which it has no test vectors.
 */
static bool daemon_has_seed_function(void)
{
    /* Its verdict on the dummy would mislead. The daemon starts its threads after its plugins. */
    typeof(dbg) log = dbg;
    dbg = discard;
    crypto_tester_t *tester = crypto_tester_create();
    tester->test_ke(tester, CURVE_25519, note_construction, NULL, "qkdkem");
    tester->destroy(tester);
    dbg = log;
    return !was_constructed;
}

bool daemon_matches_headers(void)
{
    /* Until the version is known, only the log function is safe to use. */
    char version[VERSION_SIZE] = "unknown";
    dl_iterate_phdr(read_version, version);
    if (strcmp(version, VERSION) != 0) {
        DBG1(DBG_LIB, "qkdkem: built for strongSwan %s, but this daemon's version is %s; "
             "build the plugin again with `make strongswan`", VERSION, version);
        return false;
    }

    bool has_seed_function = offsetof(key_exchange_t, get_method) >
                             offsetof(key_exchange_t, get_public_key) + sizeof(void *);
    if (has_seed_function != daemon_has_seed_function()) {
        DBG1(DBG_LIB, "qkdkem: the daemon and the plugin differ in --without-testable-ke; "
             "build the plugin from source that is configured as the daemon was");
        return false;
    }
    return true;
}
