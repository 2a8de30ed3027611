/* Preloaded into the server, this sets its wall clock back by CLOCK_BEHIND_SECONDS. */
#define _GNU_SOURCE
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int clock_gettime(clockid_t clock, struct timespec *time) {
    int outcome = syscall(SYS_clock_gettime, clock, time);
    if (outcome == 0 && clock == CLOCK_REALTIME) time->tv_sec -= atol(getenv("CLOCK_BEHIND_SECONDS"));
    return outcome;
}
