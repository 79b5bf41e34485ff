/*
 * strongSwan takes a key exchange that fails for a wrong configuration, and retries only a rekey
 * that the responder has refused. Ours fail whenever a KME or an agent is down for a moment.
 *
 * Use no member of ike_sa_t, peer_cfg_t or daemon_t that follows an "#ifdef ME", such as a
 * peer_cfg_t's get_ref and destroy. Debian's daemon has those blocks, and our headers may not.
 */

#include "restart.h"

#include <collections/hashtable.h>
#include <daemon.h>
#include <processing/jobs/callback_job.h>
#include <threading/mutex.h>

/* Like strongSwan's own pause after a failed rekey, since each attempt may spend a key. */
#define DELAY_SECONDS 10

/* The controller's arguments for a call that does not wait. link.sh says which kind it has. */
#ifdef CONTROLLER_HAS_LEVEL
#define WITHOUT_WAITING NULL, NULL, LEVEL_SILENT, 0
#else
#define WITHOUT_WAITING NULL, NULL, 0
#endif

typedef struct {
    char *connection;
    /* The unique ID of an IKE SA that only the peer has replaced, or 0. */
    uint32_t abandoned;
} restart_t;

/* The scheduled restarts by their connections, so that each has at most one. */
static hashtable_t *pending;
static mutex_t *mutex;

static __thread bool has_lost_answer;

/* References to the connection's children that are meant to start by themselves. */
static linked_list_t *automatic_children(const char *connection)
{
    linked_list_t *found = linked_list_create();
    enumerator_t *peers =
        charon->backends->create_peer_cfg_enumerator(charon->backends, NULL, NULL, NULL, NULL, IKE_ANY);
    peer_cfg_t *peer;
    while (peers->enumerate(peers, &peer)) {
        if (!streq(peer->get_name(peer), connection))
            continue;
        enumerator_t *children = peer->create_child_cfg_enumerator(peer);
        child_cfg_t *child;
        while (children->enumerate(children, &child)) {
            if (child->get_start_action(child) != ACTION_NONE)
                found->insert_last(found, child->get_ref(child));
        }
        children->destroy(children);
    }
    peers->destroy(peers);
    return found;
}

/* This waits for each SA that another thread holds, and so for a rekey that is just ending. */
static bool is_rekeying(const char *connection)
{
    enumerator_t *all = charon->controller->create_ike_sa_enumerator(charon->controller, TRUE);
    ike_sa_t *sa;
    bool found = false;
    while (!found && all->enumerate(all, &sa))
        found = sa->get_state(sa) == IKE_REKEYING && streq(sa->get_name(sa), connection);
    all->destroy(all);
    return found;
}

static job_requeue_t run(void *data)
{
    restart_t *this = data;
    /* strongSwan would overlook that SA and its children, and start a second tunnel. */
    if (!this->abandoned && is_rekeying(this->connection))
        return JOB_RESCHEDULE(1);
    mutex->lock(mutex);
    pending->remove(pending, this->connection);
    mutex->unlock(mutex);

    controller_t *controller = charon->controller;
    linked_list_t *children = automatic_children(this->connection);
    if (this->abandoned && children->get_count(children)) {
        DBG1(DBG_IKE, "qkdkem: only the peer has rekeyed %s, so it starts anew", this->connection);
        /* By force, so that the next SA's INITIAL_CONTACT makes the peer drop its own. */
        controller->terminate_ike(controller, this->abandoned, TRUE, WITHOUT_WAITING);
    }
    child_cfg_t *child;
    while (children->remove_first(children, (void **)&child) == SUCCESS) {
        peer_cfg_t *peer = charon->backends->get_peer_cfg_by_name(charon->backends, this->connection);
        /* This takes both references. It skips a child that is up, before any exchange. */
        if (peer)
            controller->initiate(controller, peer, child, WITHOUT_WAITING, FALSE);
        else
            child->destroy(child);
    }
    children->destroy(children);
    return JOB_REQUEUE_NONE;
}

static void destroy(void *data)
{
    restart_t *this = data;
    free(this->connection);
    free(this);
}

static void schedule(const char *connection, uint32_t abandoned)
{
    mutex->lock(mutex);
    restart_t *this = pending->get(pending, connection);
    if (!this) {
        INIT(this, .connection = strdup(connection));
        pending->put(pending, this->connection, this);
        job_t *job = (job_t *)callback_job_create(run, this, destroy, NULL);
        lib->scheduler->schedule_job(lib->scheduler, job, DELAY_SECONDS);
    }
    if (abandoned)
        this->abandoned = abandoned;
    mutex->unlock(mutex);
}

/*
 * A responder moves to the new IKE SA as it answers. If we then fall back on the old one, it ignores
 * our requests and closes the tunnel after 90 s. The children carry packets until we start anew.
 */
static bool ike_state_change(listener_t *this, ike_sa_t *sa, ike_sa_state_t state)
{
    if (has_lost_answer && sa->get_state(sa) == IKE_REKEYING && state == IKE_ESTABLISHED)
        schedule(sa->get_name(sa), sa->get_unique_id(sa));
    return TRUE;
}

static listener_t listener = {.ike_state_change = ike_state_change};

void restart_init(void)
{
    pending = hashtable_create(hashtable_hash_str, hashtable_equals_str, 8);
    mutex = mutex_create(MUTEX_TYPE_DEFAULT);
    charon->bus->add_listener(charon->bus, &listener);
}

/* The daemon has destroyed its SAs and jobs by now. */
void restart_deinit(void)
{
    charon->bus->remove_listener(charon->bus, &listener);
    mutex->destroy(mutex);
    pending->destroy(pending);
}

char *restart_current_connection(void)
{
    ike_sa_t *sa = charon->bus->get_sa(charon->bus);
    return sa ? strdup(sa->get_name(sa)) : NULL;
}

void restart_note_lost_answer(void)
{
    has_lost_answer = true;
}

void restart_later(const char *connection)
{
    has_lost_answer = false;
    schedule(connection, 0);
}
