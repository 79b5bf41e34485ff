/*
 * Fetches a page from a loopback port over and over, each time with a full handshake, until a
 * line or the end comes on standard input. Then it prints the longest attempt in milliseconds,
 * and the mean in microseconds.
 *
 * usage: load PORT THREADS FINISHED_FILE FAILED_FILE [RATE COUNT]
 * With RATE and COUNT it makes COUNT attempts, RATE a second, and ends by itself. An attempt starts
 * on time however long the earlier ones take, as long as a thread is free.
 * For a page that came it appends the UUID that the ServerHello named to the first file, as a
 * line. For a failure it appends one byte to the second.
 */

#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include <openssl/err.h>
#include <openssl/ssl.h>

enum { ID_LINE = 37, MAX_THREADS = 256, HANG_SECONDS = 60 };
enum { KEY_SHARE = 51, PAPER = 0x3768, TRIPLE = 0xfed0, PAPER_BASE = 1088, TRIPLE_BASE = 1120 };
enum { KEY_ID_FIELD = 3 };

static SSL_CTX *ctx;
static int port, finished_file, failed_file;
static long rate, total, began;
static atomic_int stop;
static atomic_long turns, attempts, spent;

static void die(const char *why)
{
    fprintf(stderr, "%s\n", why);
    ERR_print_errors_fp(stderr);
    _exit(1);
}

static int u16(const unsigned char *bytes)
{
    return bytes[0] << 8 | bytes[1];
}

/* Reads the key ID off the wire. The server is ours, so its lengths are trusted. */
static void note_id(int sent, int version, int type, const void *message, size_t len, SSL *ssl,
                    void *argument)
{
    const unsigned char *at = message, *end = at + len;
    char *id = argument;

    if (sent || type != SSL3_RT_HANDSHAKE || at[0] != SSL3_MT_SERVER_HELLO)
        return;
    for (at += 38 + 1 + at[38] + 5; at < end && u16(at) != KEY_SHARE;)
        at += 4 + u16(at + 2);
    if (at < end && u16(at + 4) == PAPER) {
        for (int i = 0; i < 16; i++)
            id += sprintf(id, i >= 4 && i <= 10 && i % 2 == 0 ? "-%02x" : "%02x",
                          at[8 + PAPER_BASE + i]);
    } else if (at < end && u16(at + 4) == TRIPLE) {
        for (at += 8 + TRIPLE_BASE + 1; at[0] != KEY_ID_FIELD;)
            at += 3 + u16(at + 1);
        memcpy(id, at + 3, ID_LINE - 1);
    }
}

static int fetch(char *id)
{
    static const char request[] = "GET / HTTP/1.0\r\n\r\n";
    struct sockaddr_in server = { AF_INET, htons(port), { htonl(INADDR_LOOPBACK) } };
    struct timeval patience = { HANG_SECONDS, 0 };
    int fd = socket(AF_INET, SOCK_STREAM, 0), on = 1, came;
    SSL *ssl = SSL_new(ctx);
    char page[512];

    if (fd < 0 || !ssl || !SSL_set_fd(ssl, fd))
        die("out of descriptors or memory");
    setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    SSL_set_msg_callback(ssl, note_id);
    SSL_set_msg_callback_arg(ssl, id);
    came = connect(fd, (struct sockaddr *)&server, sizeof server) == 0 && SSL_connect(ssl) == 1
        && SSL_write(ssl, request, sizeof request - 1) > 0 && SSL_read(ssl, page, sizeof page) > 12
        && memcmp(page, "HTTP/1.1 200", 12) == 0;
    if (!came && SSL_want_read(ssl) && errno == EAGAIN)
        die("the server hangs");
    ERR_clear_error();
    SSL_free(ssl);
    close(fd);
    return came;
}

static long microseconds(void)
{
    struct timespec now;

    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

/* Waits until the next attempt is due, and returns 0 if there is none. */
static int take_turn(void)
{
    long turn, early;

    if (!rate)
        return !stop;
    if ((turn = turns++) >= total)
        return 0;
    early = began + turn * 1000000 / rate - microseconds();
    if (early > 0)
        usleep(early);
    return 1;
}

static void *work(void *argument)
{
    long *longest = argument;

    while (take_turn()) {
        char id[ID_LINE] = "no key ID in the server's hello.....";
        long started = microseconds();
        int came = fetch(id);
        long took = microseconds() - started;

        attempts++;
        spent += took;
        *longest = took > *longest ? took : *longest;
        id[ID_LINE - 1] = '\n';
        if (came ? write(finished_file, id, ID_LINE) != ID_LINE : write(failed_file, "x", 1) != 1)
            die("cannot write");
        if (!came && !rate)
            usleep(10000);
    }
    return NULL;
}

int main(int argc, char **argv)
{
    pthread_t threads[MAX_THREADS];
    long longest[MAX_THREADS] = { 0 }, most = 0;
    int count;

    if ((argc != 5 && argc != 7) || (count = atoi(argv[2])) > MAX_THREADS)
        die("usage: load PORT THREADS FINISHED_FILE FAILED_FILE [RATE COUNT]");
    if (argc == 7) {
        rate = atol(argv[5]);
        total = atol(argv[6]);
    }
    signal(SIGPIPE, SIG_IGN);
    port = atoi(argv[1]);
    finished_file = open(argv[3], O_WRONLY | O_CREAT | O_APPEND, 0600);
    failed_file = open(argv[4], O_WRONLY | O_CREAT | O_APPEND, 0600);
    if (finished_file < 0 || failed_file < 0 || !(ctx = SSL_CTX_new(TLS_client_method())))
        die("cannot start");
    began = microseconds();
    for (int i = 0; i < count; i++)
        if (pthread_create(&threads[i], NULL, work, &longest[i]))
            die("cannot start a thread");
    if (!rate)
        getchar();
    stop = 1;
    for (int i = 0; i < count; i++) {
        pthread_join(threads[i], NULL);
        most = longest[i] > most ? longest[i] : most;
    }
    SSL_CTX_free(ctx);
    printf("longest %ld\nmean %ld\n", most / 1000, attempts ? spent / attempts : 0);
    return 0;
}
