#pragma once

#include <stdbool.h>

/* Whether the daemon has the structures that we were compiled for. If not, logs why. */
bool daemon_matches_headers(void);
