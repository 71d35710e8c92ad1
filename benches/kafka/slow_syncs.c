/* Preloaded into Kafka: every sync takes 1 ms longer while the file that SLOW_SYNCS_WHILE names exists. */
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

static int sync_with(long call, int fd) {
    const char *flag = getenv("SLOW_SYNCS_WHILE");
    if (flag && access(flag, F_OK) == 0) usleep(1000);
    return (int)syscall(call, fd);
}

int fsync(int fd) { return sync_with(SYS_fsync, fd); }
int fdatasync(int fd) { return sync_with(SYS_fdatasync, fd); }
