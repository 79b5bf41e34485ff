/*
 * A library for LD_PRELOAD. While the file $SLOW_DISK exists, a write to a file whose name ends in
 * .jsonl does not return, as on a disk that has stalled. Each such write adds a byte to $SLOW_DISK.
 * With $SLOW_DISK_MS, it returns after that many milliseconds instead.
 */

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

static void stall(int fd)
{
    const char *flag = getenv("SLOW_DISK"), *millis = getenv("SLOW_DISK_MS");
    char link[32], path[PATH_MAX];
    ssize_t len;
    int mark;

    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    len = readlink(link, path, sizeof path);
    if (!flag || len < 6 || memcmp(path + len - 6, ".jsonl", 6) != 0)
        return;
    if ((mark = open(flag, O_WRONLY | O_APPEND)) < 0)
        return;
    syscall(SYS_write, mark, "x", 1);
    close(mark);
    if (millis)
        usleep(1000 * atoi(millis));
    while (!millis && access(flag, F_OK) == 0)
        usleep(5000);
}

ssize_t write(int fd, const void *bytes, size_t len)
{
    stall(fd);
    return syscall(SYS_write, fd, bytes, len);
}

ssize_t writev(int fd, const struct iovec *parts, int count)
{
    stall(fd);
    return syscall(SYS_writev, fd, parts, count);
}
