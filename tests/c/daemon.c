/*
 * Programs that treat their descriptors and children as daemons do. Each loads OpenSSL first, and
 * then makes QKD exchanges with itself. A failed check ends it with an error.
 *
 *   daemon detach DIR    forks, closes all descriptors, opens files of its own in DIR, and makes an
 *                        exchange and a failed one. At exit its files must be open and empty
 *   daemon jail DIR      the same, in DIR as its chroot
 *   daemon close DIR     the same without a fork, after a first exchange
 *   daemon pipe DIR      makes a failed exchange in that chroot, with a broken pipe as standard error
 *   daemon workers N     forks N children that make one exchange each and stay, then makes another
 */
#include <fcntl.h>
#include <openssl/evp.h>
#include <openssl/ssl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#define FILES 32
/* The exit status is the line, since there may be no standard error. */
#define REQUIRE(condition) ((condition) ? (void)0 : _exit(__LINE__))

static int has_files;

/* With too little room for the ciphertext, it fails and the provider logs that. */
static int exchange(size_t room)
{
    unsigned char ciphertext[4096], secret[256];
    size_t secret_len = sizeof secret;
    EVP_PKEY_CTX *maker = EVP_PKEY_CTX_new_from_name(NULL, "qkd_mlkem768", NULL), *user;
    EVP_PKEY *key = NULL;

    REQUIRE(maker && EVP_PKEY_keygen_init(maker) == 1 && EVP_PKEY_keygen(maker, &key) == 1);
    REQUIRE((user = EVP_PKEY_CTX_new_from_pkey(NULL, key, NULL)) && EVP_PKEY_encapsulate_init(user, NULL) == 1);
    int ok = EVP_PKEY_encapsulate(user, ciphertext, &room, secret, &secret_len) == 1;
    EVP_PKEY_CTX_free(user);
    EVP_PKEY_free(key);
    EVP_PKEY_CTX_free(maker);
    return ok;
}

static void check_files(void)
{
    struct stat file;

    for (int fd = 0; has_files && fd < FILES; fd++)
        REQUIRE(fstat(fd, &file) == 0 && S_ISREG(file.st_mode) && file.st_size == 0);
}

static void reopen_everything(const char *dir, int is_jail)
{
    char name[32];

    REQUIRE(chdir(dir) == 0 && (!is_jail || chroot(".") == 0));
    for (int fd = 0; fd < 1024; fd++)
        close(fd);
    for (int fd = 0; fd < FILES; fd++) {
        snprintf(name, sizeof name, "own-%d", fd);
        REQUIRE(open(name, O_WRONLY | O_APPEND | O_CREAT | O_TRUNC, 0600) == fd);
    }
    has_files = 1;
    REQUIRE(exchange(4096) && !exchange(1));
}

static void start_workers(int count)
{
    int done[2];
    char ok;

    REQUIRE(exchange(4096) && pipe(done) == 0);
    for (int i = 0; i < count; i++) {
        pid_t child = fork();

        if (child == 0) {
            ok = exchange(4096);
            REQUIRE(write(done[1], &ok, 1) == 1);
            pause();
        }
        REQUIRE(child > 0 && read(done[0], &ok, 1) == 1 && ok);
    }
    REQUIRE(exchange(4096));
    puts("all are idle");
    fflush(stdout);
    pause();
}

int main(int argc, char **argv)
{
    int status, ends[2];

    /* Registered first, it runs after OpenSSL has unloaded the provider. */
    atexit(check_files);
    REQUIRE(argc == 3 && OPENSSL_init_ssl(OPENSSL_INIT_LOAD_CONFIG, NULL));
    if (strcmp(argv[1], "workers") == 0) {
        start_workers(atoi(argv[2]));
    } else if (strcmp(argv[1], "pipe") == 0) {
        signal(SIGPIPE, SIG_DFL);
        REQUIRE(pipe(ends) == 0 && dup2(ends[1], 2) == 2 && close(ends[0]) == 0);
        REQUIRE(chroot(argv[2]) == 0 && !exchange(1));
    } else if (strcmp(argv[1], "close") == 0) {
        REQUIRE(exchange(4096));
        reopen_everything(argv[2], 0);
    } else if (fork() == 0) {
        reopen_everything(argv[2], strcmp(argv[1], "jail") == 0);
    } else {
        REQUIRE(wait(&status) > 0 && WIFEXITED(status));
        return WEXITSTATUS(status);
    }
    return 0;
}
