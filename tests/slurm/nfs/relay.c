// Usage: relay GUEST_ADDRESS HOST QUIRK [FUSE OPTION]... DIRECTORY
//
// Mounts that host's NFS client, which is in the guest, through FUSE. It caches nothing itself, so a
// program meets NFS's own caches and waits. Two quirks imitate other file systems: `no-links`
// refuses links of both kinds, and `stale-names` keeps "not found" for 5 s whatever a listing shows.
#define _GNU_SOURCE
#define FUSE_USE_VERSION 31
#include <arpa/inet.h>
#include <dirent.h>
#include <errno.h>
#include <fuse3/fuse.h>
#include <limits.h>
#include <netinet/tcp.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "calls.h"

// The kernel adds it to the flags of a file that it opens to execute.
enum { FMODE_EXEC = 040 };

typedef struct fuse_file_info *open_file;

struct waiter {
    sem_t answered;
    void *out;
    int64_t result;
};

static int guest;
static const char *quirk;

static int64_t ask(struct call call, open_file file, const void *data, void *out) {
    struct waiter waiter = {.out = out};
    sem_init(&waiter.answered, 0, 0);
    call.waiter = &waiter;
    call.descriptor = file ? (int)file->fh : -1;
    call.user = fuse_get_context()->uid;
    call.group = fuse_get_context()->gid;
    send_call(guest, call, data);
    while (sem_wait(&waiter.answered)) {}
    return waiter.result;
}

static void *hear_answers(void *unused) {
    struct call call;
    while (receive_all(guest, &call, sizeof call)) {
        struct waiter *waiter = call.waiter;
        if (!receive_all(guest, waiter->out, call.size)) break;
        waiter->result = call.result;
        sem_post(&waiter->answered);
    }
    _exit(1);
    return unused;
}

static int64_t at(enum operation operation, const char *path, open_file file, int64_t first, int64_t second, void *out) {
    if (!path && !file) return -ESTALE;
    struct call call = {.operation = operation, .first = first, .second = second, .size = path ? strlen(path) : 0};
    return ask(call, file, path, out);
}

static int between(enum operation operation, const char *from, const char *to, int64_t flags) {
    char both[2 * PATH_MAX];
    if (operation != RENAME && !strcmp(quirk, "no-links")) return -EPERM;
    int size = snprintf(both, sizeof both, "%s%c%s", from, 0, to);
    return ask((struct call){.operation = operation, .first = flags, .size = size}, NULL, both, NULL);
}

// The lab enters a host through its root, which must work in a stall too.
static bool is_root(const char *path) { return path && !strcmp(path, "/"); }

static int on_getattr(const char *path, struct stat *found, open_file file) {
    if (!is_root(path)) return at(STAT, path, file, 0, 0, found);
    *found = (struct stat){.st_ino = 2, .st_mode = S_IFDIR | 0777, .st_nlink = 2};
    return 0;
}

static int on_readlink(const char *path, char *target, size_t room) {
    int64_t size = at(READLINK, path, NULL, room - 1, 0, target);
    if (size < 0) return size;
    target[size] = 0;
    return 0;
}

static int on_create(const char *path, mode_t mode, open_file file) {
    int64_t descriptor = at(OPEN, path, NULL, file->flags & ~FMODE_EXEC, mode, NULL);
    file->fh = descriptor;
    return descriptor < 0 ? descriptor : 0;
}

static int on_write(const char *, const char *data, size_t size, off_t offset, open_file file) {
    return ask((struct call){.operation = WRITE, .second = offset, .size = size}, file, data, NULL);
}

static int on_readdir(const char *, void *list, fuse_fill_dir_t add, off_t, open_file file, enum fuse_readdir_flags) {
    char *entries = malloc(MAX_DATA);
    int64_t size = at(LIST, NULL, file, 0, 0, entries);
    for (int64_t offset = 0; offset < size;) {
        struct dirent64 *entry = (void *)(entries + offset);
        add(list, entry->d_name, &(struct stat){.st_ino = entry->d_ino, .st_mode = DTTOIF(entry->d_type)}, 0, 0);
        offset += entry->d_reclen;
    }
    free(entries);
    return size < 0 ? size : 0;
}

static int on_access(const char *path, int mode) { return is_root(path) ? 0 : at(ACCESS, path, NULL, mode, 0, NULL); }
static int on_chmod(const char *path, mode_t mode, open_file file) { return at(CHMOD, path, file, mode, 0, NULL); }
static int on_flush(const char *, open_file file) { return at(FLUSH, NULL, file, 0, 0, NULL); }
static int on_fsync(const char *, int, open_file file) { return at(FSYNC, NULL, file, 0, 0, NULL); }
static int on_link(const char *from, const char *to) { return between(LINK, from, to, 0); }
static int on_mkdir(const char *path, mode_t mode) { return at(MKDIR, path, NULL, mode, 0, NULL); }
static int on_open(const char *path, open_file file) { return on_create(path, 0, file); }
static int on_read(const char *, char *to, size_t size, off_t offset, open_file file) { return at(READ, NULL, file, size, offset, to); }
static int on_release(const char *, open_file file) { return at(CLOSE, NULL, file, 0, 0, NULL); }
static int on_rename(const char *from, const char *to, unsigned flags) { return between(RENAME, from, to, flags); }
static int on_rmdir(const char *path) { return at(RMDIR, path, NULL, 0, 0, NULL); }
static int on_statfs(const char *, struct statvfs *found) { return at(STATFS, "/", NULL, 0, 0, found); }
static int on_symlink(const char *target, const char *path) { return between(SYMLINK, target, path, 0); }
static int on_truncate(const char *path, off_t size, open_file file) { return at(TRUNCATE, path, file, size, 0, NULL); }
static int on_unlink(const char *path) { return at(UNLINK, path, NULL, 0, 0, NULL); }
static int on_utimens(const char *path, const struct timespec times[2], open_file file) {
    return at(SET_TIME, path, file, times[1].tv_sec, times[1].tv_nsec, NULL);
}

static void *on_init(struct fuse_conn_info *connection, struct fuse_config *config) {
    connection->want &= ~(FUSE_CAP_READDIRPLUS | FUSE_CAP_READDIRPLUS_AUTO | FUSE_CAP_AUTO_INVAL_DATA);
    config->direct_io = config->hard_remove = config->nullpath_ok = config->use_ino = true;
    // A call carries its whole path, which the NFS client looks up again.
    config->entry_timeout = 1;
    config->attr_timeout = 0;
    config->negative_timeout = strcmp(quirk, "stale-names") ? 0 : 5;
    pthread_create(&(pthread_t){0}, NULL, hear_answers, NULL);
    return NULL;
}

int main(int count, char **words) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(RELAY_PORT)};
    guest = socket(AF_INET, SOCK_STREAM, 0);
    if (count < 5 || !inet_aton(words[1], &address.sin_addr) || connect(guest, (void *)&address, sizeof address)) {
        perror("relay");
        return 1;
    }
    setsockopt(guest, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    dprintf(guest, "%s\n", words[2]);
    quirk = words[3];
    struct fuse_operations operations = {
        .access = on_access, .chmod = on_chmod, .create = on_create, .flush = on_flush,
        .fsync = on_fsync, .fsyncdir = on_fsync, .getattr = on_getattr, .init = on_init,
        .link = on_link, .mkdir = on_mkdir, .open = on_open, .opendir = on_open,
        .read = on_read, .readdir = on_readdir, .readlink = on_readlink, .release = on_release,
        .releasedir = on_release, .rename = on_rename, .rmdir = on_rmdir, .statfs = on_statfs,
        .symlink = on_symlink, .truncate = on_truncate, .unlink = on_unlink, .utimens = on_utimens,
        .write = on_write,
    };
    return fuse_main(count - 3, words + 3, &operations, NULL);
}
