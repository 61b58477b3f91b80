// File calls on their way between relay.c, on the test machine, and client.c, in the guest.
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/socket.h>
#include <sys/uio.h>

enum { MAX_DATA = 4 << 20, RELAY_PORT = 9421 };

enum operation {
    ACCESS, CHMOD, CLOSE, FLUSH, FSYNC, LINK, LIST, MKDIR, OPEN, READ, READLINK,
    RENAME, RMDIR, SET_TIME, STAT, STATFS, SYMLINK, TRUNCATE, UNLINK, WRITE,
};

// `size` bytes follow it: a path, two paths, or a file's data. Its answer has the same form.
struct call {
    void *waiter;
    enum operation operation;
    uint32_t user, group;
    // Of an open file, or -1 if the path is meant.
    int descriptor;
    int64_t first, second;
    // Minus errno, if it has failed.
    int64_t result;
    int64_t size;
};

static bool receive_all(int connection, void *to, int64_t size) {
    return size == 0 || recv(connection, to, size, MSG_WAITALL) == size;
}

static void send_call(int connection, struct call call, const void *data) {
    static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
    struct iovec parts[] = {{&call, sizeof call}, {(void *)data, call.size}};
    pthread_mutex_lock(&turn);
    sendmsg(connection, &(struct msghdr){.msg_iov = parts, .msg_iovlen = 2}, MSG_NOSIGNAL);
    pthread_mutex_unlock(&turn);
}
