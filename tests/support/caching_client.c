/* A client of a shared file system that caches as NFS does, made by changing libfuse's pass-through example.
 *
 * Names, missing names and attributes are cached for the mount's timeout. A name stays bound to its file through a
 * rename elsewhere. Opening a file renews its attributes, and using one that was removed elsewhere gives ESTALE.
 * The variable LOCKS is "shared", "local" (NFS with nolock) or "none" (Lustre without flock).
 */
#define _GNU_SOURCE
#define FUSE_USE_VERSION 34
#include <fuse_lowlevel.h>

static struct fuse_session *session;
static struct fuse_session *caching_session(struct fuse_args *, const struct fuse_lowlevel_ops *, size_t, void *);

#define fuse_session_new caching_session
#include <passthrough_ll.c>
#undef fuse_session_new

static bool answered_stale(fuse_req_t request, fuse_ino_t node) {
    struct stat status;
    bool is_stale = fstat(lo_fd(request, node), &status) == 0 && status.st_nlink == 0;
    if (is_stale)
        fuse_reply_err(request, ESTALE);
    return is_stale;
}

static void look_up(fuse_req_t request, fuse_ino_t parent, const char *name) {
    struct fuse_entry_param entry;
    if (answered_stale(request, parent))
        return;
    int error = lo_do_lookup(request, parent, name, &entry);
    if (error && error != ENOENT)
        fuse_reply_err(request, error);
    else
        fuse_reply_entry(request, &entry); /* with node 0, the kernel remembers the miss */
}

static void open_file(fuse_req_t request, fuse_ino_t node, struct fuse_file_info *file) {
    if (answered_stale(request, node))
        return;
    fuse_lowlevel_notify_inval_inode(session, node, -1, 0);
    lo_open(request, node, file);
}

static void open_folder(fuse_req_t request, fuse_ino_t node, struct fuse_file_info *file) {
    if (!answered_stale(request, node))
        lo_opendir(request, node, file);
}

static void make_file(fuse_req_t request, fuse_ino_t parent, const char *name, mode_t mode,
                      struct fuse_file_info *file) {
    if (!answered_stale(request, parent))
        lo_create(request, parent, name, mode, file);
}

static void refuse_lock(fuse_req_t request, fuse_ino_t node, struct fuse_file_info *file, int operation) {
    fuse_reply_err(request, ENOSYS);
}

static struct fuse_session *caching_session(struct fuse_args *arguments, const struct fuse_lowlevel_ops *plain,
                                            size_t size, void *data) {
    struct fuse_lowlevel_ops changed = *plain;
    const char *locks = getenv("LOCKS");
    changed.lookup = look_up;
    changed.open = open_file;
    changed.opendir = open_folder;
    changed.create = make_file;
    if (strcmp(locks, "shared"))
        changed.flock = strcmp(locks, "none") ? NULL : refuse_lock;
    ((struct lo_data *)data)->flock = changed.flock != NULL;
    return session = fuse_session_new(arguments, &changed, size, data);
}
