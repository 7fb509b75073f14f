/* Preloaded into every process. Shifts the wall clock of gpupower-hook by the seconds in
 * /etc/clock-skew/HOSTNAME. Slurm and munge keep the true time, so their credentials stay valid. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

static long skew_seconds;

__attribute__((constructor)) static void read_skew(void)
{
	char program[4096] = "", path[128] = "/etc/clock-skew/";
	FILE *file;

	if (readlink("/proc/self/exe", program, sizeof(program) - 1) < 0 ||
	    !strstr(program, "/gpupower-hook") || gethostname(path + strlen(path), 65) ||
	    !(file = fopen(path, "r")))
		return;
	if (fscanf(file, "%ld", &skew_seconds) != 1)
		skew_seconds = 0;
	fclose(file);
}

int clock_gettime(clockid_t clock, struct timespec *time)
{
	static int (*real_clock_gettime)(clockid_t, struct timespec *);
	int result;

	if (!real_clock_gettime)
		real_clock_gettime = dlsym(RTLD_NEXT, "clock_gettime");
	result = real_clock_gettime(clock, time);
	if (result == 0 && clock == CLOCK_REALTIME)
		time->tv_sec += skew_seconds;
	return result;
}
