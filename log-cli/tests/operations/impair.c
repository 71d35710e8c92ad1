/* Preloaded into a node, to slow its disk or to set its clock ahead.
 *
 *   SLOW_SYNC_MS     added to every sync
 *   SLOW_LAYOUT_MS   added to allocations, renames and syncs of a directory, while SLOW_FLAG exists
 *   CLOCK_AHEAD_S    added to the wall clock
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#define NEXT(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static long setting(const char *name) {
    const char *value = getenv(name);
    return value ? atol(value) : 0;
}

static void change_layout(void) {
    const char *flag = getenv("SLOW_FLAG");
    if (flag && access(flag, F_OK) == 0) usleep(1000 * setting("SLOW_LAYOUT_MS"));
}

static void begin_sync(int fd) {
    struct stat status;
    if (fstat(fd, &status) == 0 && S_ISDIR(status.st_mode)) change_layout();
    usleep(1000 * setting("SLOW_SYNC_MS"));
}

int fsync(int fd) {
    begin_sync(fd);
    return NEXT(fsync)(fd);
}

int fdatasync(int fd) {
    begin_sync(fd);
    return NEXT(fdatasync)(fd);
}

int fallocate(int fd, int mode, off_t from, off_t bytes) {
    change_layout();
    return NEXT(fallocate)(fd, mode, from, bytes);
}

int posix_fallocate(int fd, off_t from, off_t bytes) {
    change_layout();
    return NEXT(posix_fallocate)(fd, from, bytes);
}

int rename(const char *from, const char *to) {
    change_layout();
    return NEXT(rename)(from, to);
}

int clock_gettime(clockid_t clock, struct timespec *time) {
    int result = NEXT(clock_gettime)(clock, time);
    if (clock == CLOCK_REALTIME) time->tv_sec += setting("CLOCK_AHEAD_S");
    return result;
}
