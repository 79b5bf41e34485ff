/* Starts a connection again after an exchange that we began has failed. */
#pragma once

void restart_init(void);
void restart_deinit(void);

/* The name of the connection that this thread is working on, to be freed. May be null. */
char *restart_current_connection(void);

/* We have no key for the responder's answer. Holds on this thread until restart_later. */
void restart_note_lost_answer(void);

/* An exchange of this connection has ended without a secret. */
void restart_later(const char *connection);
