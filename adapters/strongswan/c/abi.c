/* strongSwan has no stable ABI, and before 6.0.3 loads any plugin. So the plugin checks the daemon. */

#include "abi.h"

#include <ctype.h>
#include <link.h>

#include <library.h>
#include <crypto/crypto_tester.h>

/* Whether the bytes hold our version as a whole word, and not as part of a longer one. */
static bool names_our_version(const char *start, const char *end)
{
    const size_t len = strlen(VERSION);
    for (const char *at = start; (at = memmem(at, end - at, VERSION, len)); at++) {
        if (at > start && at + len < end && !isdigit((unsigned char)at[-1]) &&
            (at[len] == '\0' || at[len] == ',' || at[len] == ')'))
            return true;
    }
    return false;
}

/* No library or function tells the version, but each daemon has it among the strings that it logs. */
static int search_program(struct dl_phdr_info *program, size_t size, void *is_found)
{
    for (int i = 0; i < program->dlpi_phnum; i++) {
        const ElfW(Phdr) *segment = &program->dlpi_phdr[i];
        const char *start = (const char *)(program->dlpi_addr + segment->p_vaddr);
        if (segment->p_type == PT_LOAD && (segment->p_flags & (PF_R | PF_W)) == PF_R)
            *(bool *)is_found |= names_our_version(start, start + segment->p_filesz);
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
    bool is_our_version = false;
    dl_iterate_phdr(search_program, &is_our_version);
    if (!is_our_version) {
        DBG1(DBG_LIB, "qkdkem: built for strongSwan %s, but this daemon is another version; "
             "build the plugin again with `make strongswan`", VERSION);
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
