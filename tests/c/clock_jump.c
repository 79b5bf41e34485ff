/*
 * A library for LD_PRELOAD. Once the file $SUSPENDED exists, boot time and the wall clock are ten
 * seconds ahead, as after a suspend. Once $RESTORED exists, the wall clock is ten more ahead, as
 * when it is set after a snapshot is restored.
 */

#include <errno.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static int jump(const char *variable)
{
    const char *flag = getenv(variable);
    int saved = errno, exists = flag && access(flag, F_OK) == 0;

    errno = saved;
    return exists ? 10 : 0;
}

int clock_gettime(clockid_t clock, struct timespec *time)
{
    if (syscall(SYS_clock_gettime, clock, time) != 0)
        return -1;
    if (clock == CLOCK_BOOTTIME || clock == CLOCK_REALTIME)
        time->tv_sec += jump("SUSPENDED");
    if (clock == CLOCK_REALTIME)
        time->tv_sec += jump("RESTORED");
    return 0;
}
