/* strongSwan's tables for a plugin and a key exchange, filled in with calls to the Rust half. */

#include <library.h>
#include <plugins/plugin.h>

#include "abi.h"
#include "restart.h"
#include "rust.h"

#define EXPORTED __attribute__((visibility("default")))

/* strongSwan gives the constructor of an exchange no context. */
static qkdkem_t *qkdkem;

typedef struct {
    key_exchange_t public;
    key_exchange_method_t method;
    qkdkem_exchange_t *rust;
    /* Its connection's name, if this end is the initiator. */
    char *initiated;
    bool has_secret;
} exchange_t;

/* The daemon frees what it is given. */
static chunk_t copy(qkdkem_bytes_t bytes)
{
    return chunk_clone(chunk_create(bytes.ptr, bytes.len));
}

static bool get_public_key(key_exchange_t *public, chunk_t *payload)
{
    exchange_t *this = (exchange_t *)public;
    if (!this->has_secret && !this->initiated)
        this->initiated = restart_current_connection();
    *payload = copy(qkdkem_exchange_payload(this->rust));
    return true;
}

static bool set_public_key(key_exchange_t *public, chunk_t payload)
{
    exchange_t *this = (exchange_t *)public;
    this->has_secret = qkdkem_exchange_receive(this->rust, (qkdkem_bytes_t){payload.ptr, payload.len});
    if (this->initiated && !this->has_secret)
        restart_note_lost_answer();
    return this->has_secret;
}

static bool get_shared_secret(key_exchange_t *public, chunk_t *secret)
{
    qkdkem_bytes_t bytes = {0};
    if (!qkdkem_exchange_secret(((exchange_t *)public)->rust, &bytes))
        return false;
    *secret = copy(bytes);
    return true;
}

static key_exchange_method_t get_method(key_exchange_t *public)
{
    return ((exchange_t *)public)->method;
}

static void destroy_exchange(key_exchange_t *public)
{
    exchange_t *this = (exchange_t *)public;
    if (this->initiated && !this->has_secret)
        restart_later(this->initiated);
    qkdkem_exchange_free(this->rust);
    free(this->initiated);
    free(this);
}

static key_exchange_t *create_exchange(key_exchange_method_t method)
{
    exchange_t *this = malloc(sizeof(*this));
    if (!this)
        return NULL;
    *this = (exchange_t){
        .public = {
            .get_public_key = get_public_key,
            .set_public_key = set_public_key,
            .get_shared_secret = get_shared_secret,
            .get_method = get_method,
            .destroy = destroy_exchange,
        },
        .method = method,
        .rust = qkdkem_exchange_new(qkdkem, method),
    };
    if (!this->rust) {
        free(this);
        return NULL;
    }
    return &this->public;
}

#define MAX_FEATURES 16
static plugin_feature_t features[MAX_FEATURES] = {PLUGIN_REGISTER(KE, create_exchange)};
static int feature_count = 1;

/* Several keywords may name one method. */
static void provide(key_exchange_method_t method)
{
    plugin_feature_t feature = PLUGIN_PROVIDE(KE, method);
    for (int i = 1; i < feature_count; i++) {
        if (plugin_feature_equals(&features[i], &feature))
            return;
    }
    if (feature_count < MAX_FEATURES)
        features[feature_count++] = feature;
}

static int get_features(plugin_t *this, plugin_feature_t *out[])
{
    *out = features;
    return feature_count;
}

static char *get_name(plugin_t *this)
{
    return "qkdkem";
}

static void destroy_plugin(plugin_t *this)
{
    restart_deinit();
    qkdkem_close(qkdkem);
    qkdkem = NULL;
}

static void log_line(const char *line)
{
    DBG1(DBG_IKE, "qkdkem: %s", line);
}

/* only_peers is a section with one ID in each value, since an ID may hold any separator. */
static qkdkem_t *open_as_configured(void)
{
    settings_t *settings = lib->settings;
    if (settings->get_str(settings, "%s.plugins.qkdkem.only_peers", NULL, lib->ns)) {
        log_line("only_peers must be a section; `qkdkem init --only-peer ID` writes one");
        return NULL;
    }
    /* One more than the Rust half accepts, so that it reports a list that is too long. */
    const char *peers[256];
    size_t count = 0;
    char *key, *id;
    enumerator_t *values =
        settings->create_key_value_enumerator(settings, "%s.plugins.qkdkem.only_peers", lib->ns);
    while (values->enumerate(values, &key, &id)) {
        if (count < countof(peers))
            peers[count++] = id;
    }
    values->destroy(values);
    char *config = settings->get_str(settings, "%s.plugins.qkdkem.config", NULL, lib->ns);
    return qkdkem_open(config, peers, count, log_line);
}

/* From 6.0.3, the daemon compares this with its own version. */
EXPORTED const char *qkdkem_plugin_version = VERSION;

EXPORTED plugin_t *qkdkem_plugin_create(void)
{
    static plugin_t plugin = {
        .get_name = get_name,
        .get_features = get_features,
        .destroy = destroy_plugin,
    };
    if (!daemon_matches_headers())
        return NULL;
    qkdkem = open_as_configured();
    if (!qkdkem)
        return NULL;
    restart_init();

    const char *keyword;
    uint16_t id;
    for (size_t i = 0; qkdkem_keyword(i, &keyword, &id); i++) {
        lib->proposal->register_token(lib->proposal, keyword, KEY_EXCHANGE_METHOD, id, 0);
        provide(id);
    }
    return &plugin;
}
