/* Preloaded into the server, this takes the place of fsync and guards the other calls that
 * the binary makes on files (`nm -D` lists them). Small reads open their file with a bare
 * system call, and meet the guard of statx instead. See disk.py. */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

static pthread_mutex_t journal_lock = PTHREAD_MUTEX_INITIALIZER;
/* Shared with the test, so that the guards cost no system call until an outage has been set. */
static const volatile char *armed;

static void control_path(char *out, const char *name) {
    snprintf(out, PATH_MAX, "%s/%s", getenv("DISK_CONTROL"), name);
}

static int open_control(const char *name) {
    char path[PATH_MAX];
    control_path(path, name);
    return syscall(SYS_openat, AT_FDCWD, path, O_RDONLY);
}

__attribute__((constructor)) static void map_armed(void) {
    int file = open_control("armed");
    armed = mmap(NULL, 1, PROT_READ, MAP_SHARED, file, 0);
    if (armed == MAP_FAILED) abort();
    close(file);
}

/* A rule applies to the paths that contain the text of its file. */
static int applies(const char *rule, const char *path) {
    char text[PATH_MAX] = "";
    int file = open_control(rule);
    if (file < 0) return 0;
    ssize_t length = read(file, text, sizeof text - 1);
    close(file);
    return length > 0 && strstr(path, text);
}

static void record(const char *link, const char *path, const struct stat *status) {
    char name[PATH_MAX], kept[64];
    control_path(name, "journal");
    FILE *journal = fopen(name, "a");
    if (S_ISDIR(status->st_mode)) {
        fprintf(journal, "dir %s", path);
        DIR *dir = opendir(link);
        for (struct dirent *entry; dir && (entry = readdir(dir));)
            fprintf(journal, " %s=%lu", entry->d_name, entry->d_type == DT_DIR ? 0 : entry->d_ino);
        if (dir) closedir(dir);
    } else {
        /* The link keeps the contents, and keeps the inode's number from being used again. */
        snprintf(kept, sizeof kept, "inodes/%lu", status->st_ino);
        control_path(name, kept);
        linkat(AT_FDCWD, link, AT_FDCWD, name, AT_SYMLINK_FOLLOW);
        fprintf(journal, "file %lu %ld", status->st_ino, status->st_size);
    }
    fprintf(journal, "\n");
    fclose(journal);
}

int fsync(int file) {
    char link[64], path[PATH_MAX] = "";
    struct stat status;
    snprintf(link, sizeof link, "/proc/self/fd/%d", file);
    if (readlink(link, path, sizeof path - 1) < 0 || fstat(file, &status) < 0) return -1;
    while (applies("stall", path)) usleep(10000);
    if (applies("fail", path)) {
        errno = EIO;
        return -1;
    }
    if (applies("record", path) && !applies("skip", path)) {
        pthread_mutex_lock(&journal_lock);
        record(link, path, &status);
        pthread_mutex_unlock(&journal_lock);
    }
    return 0;
}

int fdatasync(int file) { return fsync(file); }

/* What a call needs of the disk. Each includes those before it. */
enum need { READING, CHANGING, SPACE };

/* Sets errno if an outage covers `name` in the directory `file`, or with "" that file itself. */
static int refused(enum need need, int file, const char *name) {
    if (!armed || !*armed || !name) return 0;
    char link[64], base[PATH_MAX] = "", path[2 * PATH_MAX];
    if (name[0] != '/' && file != AT_FDCWD) {
        snprintf(link, sizeof link, "/proc/self/fd/%d", file);
        if (readlink(link, base, sizeof base - 1) < 0 || base[0] != '/') return 0;
    }
    snprintf(path, sizeof path, "%s%s%s", base, *base && *name ? "/" : "", name);
    int before = errno, cause = 0;
    if (applies("down", path)) cause = EIO;
    else if (need >= CHANGING && applies("read_only", path)) cause = EROFS;
    else if (need >= SPACE && applies("full", path)) cause = ENOSPC;
    errno = cause ? cause : before;
    return cause;
}

#define REAL(call) \
    ({ \
        static __typeof__(call) *real; \
        real ? real : (real = dlsym(RTLD_NEXT, #call)); \
    })

#define GUARD(type, call, parameters, arguments, is_refused) \
    type call parameters { return (is_refused) ? -1 : REAL(call) arguments; }

#define GUARD_OPEN(call, parameters, arguments, dir) \
    int call parameters { \
        va_list rest; \
        va_start(rest, flags); \
        int mode = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(rest, int) : 0; \
        va_end(rest); \
        enum need need = flags & (O_WRONLY | O_RDWR | O_CREAT) ? CHANGING : READING; \
        return refused(need, dir, path) ? -1 : REAL(call) arguments; \
    }

GUARD(ssize_t, write, (int file, const void *bytes, size_t size), (file, bytes, size),
      refused(SPACE, file, ""))
GUARD(ssize_t, pwrite64, (int file, const void *bytes, size_t size, off64_t at),
      (file, bytes, size, at), refused(SPACE, file, ""))
GUARD(ssize_t, writev, (int file, const struct iovec *parts, int count), (file, parts, count),
      refused(SPACE, file, ""))
/* A directory that exists is reported as such, even by a disk that could not have made it. */
GUARD(int, mkdir, (const char *path, mode_t mode), (path, mode),
      refused(access(path, F_OK) ? SPACE : READING, AT_FDCWD, path))

GUARD(int, linkat, (int from_dir, const char *from, int dir, const char *path, int flags),
      (from_dir, from, dir, path, flags), refused(CHANGING, dir, path))
GUARD(int, rename, (const char *from, const char *path), (from, path),
      refused(CHANGING, AT_FDCWD, from) || refused(CHANGING, AT_FDCWD, path))
GUARD(int, unlink, (const char *path), (path), refused(CHANGING, AT_FDCWD, path))
GUARD(int, unlinkat, (int dir, const char *path, int flags), (dir, path, flags),
      refused(CHANGING, dir, path))
GUARD(int, rmdir, (const char *path), (path), refused(CHANGING, AT_FDCWD, path))

GUARD_OPEN(open, (const char *path, int flags, ...), (path, flags, mode), AT_FDCWD)
GUARD_OPEN(open64, (const char *path, int flags, ...), (path, flags, mode), AT_FDCWD)
GUARD_OPEN(openat64, (int dir, const char *path, int flags, ...), (dir, path, flags, mode), dir)

GUARD(int, stat64, (const char *path, struct stat64 *out), (path, out),
      refused(READING, AT_FDCWD, path))
GUARD(int, lstat64, (const char *path, struct stat64 *out), (path, out),
      refused(READING, AT_FDCWD, path))
GUARD(int, fstatat64, (int dir, const char *path, struct stat64 *out, int flags),
      (dir, path, out, flags), refused(READING, dir, path))
GUARD(int, statx, (int dir, const char *path, int flags, unsigned mask, struct statx *out),
      (dir, path, flags, mask, out), refused(READING, dir, path))

DIR *opendir(const char *path) {
    return refused(READING, AT_FDCWD, path) ? NULL : REAL(opendir)(path);
}
