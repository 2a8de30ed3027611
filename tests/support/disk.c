/* Preloaded into the server, this takes the place of fsync. See disk.py. */
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static pthread_mutex_t journal_lock = PTHREAD_MUTEX_INITIALIZER;

static void control_path(char *out, const char *name) {
    snprintf(out, PATH_MAX, "%s/%s", getenv("DISK_CONTROL"), name);
}

/* A rule applies to the paths that contain the text of its file. */
static int applies(const char *rule, const char *path) {
    char name[PATH_MAX], text[256] = "";
    control_path(name, rule);
    int file = open(name, O_RDONLY);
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
