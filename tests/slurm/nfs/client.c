// Usage: client DIRECTORY. Runs in the guest, and makes one host's file calls in that directory, as
// the user who made them on the host. They come on the standard input.
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/fsuid.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "calls.h"

// In a stall, each call that waits takes one.
enum { THREADS = 96 };

static int64_t list(int directory, char *out) {
    int64_t size = 0, more;
    lseek(directory, 0, SEEK_SET);
    while ((more = getdents64(directory, out + size, MAX_DATA - size)) > 0) size += more;
    return more < 0 ? more : size;
}

// Sets the call's size to that of its answer in `out`.
static int64_t perform(struct call *call, const char *in, char *out) {
    const char *other = in + strlen(in) + 1;
    int64_t first = call->first, second = call->second, given = call->size;
    int file = call->descriptor;
    struct timespec times[] = {{0, UTIME_OMIT}, {first, second}};
    call->size = 0;
    switch (call->operation) {
    case ACCESS: return faccessat(AT_FDCWD, in, first, AT_EACCESS);
    case CHMOD: return file < 0 ? chmod(in, first) : fchmod(file, first);
    case CLOSE: return close(file);
    // NFS writes a file back whenever a descriptor of it is closed.
    case FLUSH: return close(dup(file));
    case FSYNC: return fsync(file);
    case LINK: return link(in, other);
    case LIST: return call->size = list(file, out);
    case MKDIR: return mkdir(in, first);
    case OPEN: return open(in, first, second);
    case READ: return call->size = pread(file, out, first, second);
    case READLINK: return call->size = readlink(in, out, first);
    case RENAME: return renameat2(AT_FDCWD, in, AT_FDCWD, other, first);
    case RMDIR: return rmdir(in);
    case SET_TIME: return file < 0 ? utimensat(AT_FDCWD, in, times, AT_SYMLINK_NOFOLLOW) : futimens(file, times);
    case STAT:
        call->size = sizeof(struct stat);
        return file < 0 ? lstat(in, (void *)out) : fstat(file, (void *)out);
    case STATFS:
        call->size = sizeof(struct statvfs);
        return statvfs("/", (void *)out);
    case SYMLINK: return symlink(in, other);
    case TRUNCATE: return file < 0 ? truncate(in, first) : ftruncate(file, first);
    case UNLINK: return unlink(in);
    case WRITE: return pwrite(file, in, given, second);
    }
    errno = ENOSYS;
    return -1;
}

static void *serve(void *unused) {
    static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
    char *in = malloc(MAX_DATA + 1), *out = malloc(MAX_DATA);
    for (;;) {
        struct call call;
        pthread_mutex_lock(&turn);
        if (!receive_all(0, &call, sizeof call) || !receive_all(0, in, call.size)) {
            // The host has lost its power. An exit would write back what the client has cached, so
            // the parent pulls its cable.
            kill(getppid(), SIGUSR1);
            for (;;) pause();
        }
        pthread_mutex_unlock(&turn);
        in[call.size] = 0;
        setfsgid(call.group);
        setfsuid(call.user);
        call.result = perform(&call, in, out);
        if (call.result < 0) {
            call.result = -errno;
            call.size = 0;
        }
        send_call(0, call, out);
    }
    return unused;
}

int main(int count, char **words) {
    if (count != 2 || chroot(words[1]) || chdir("/")) {
        perror("client");
        return 1;
    }
    umask(0);
    setsockopt(0, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    for (int started = 1; started < THREADS; started++) pthread_create(&(pthread_t){0}, NULL, serve, NULL);
    serve(NULL);
}
