// A stand-in for libcuda.so.1, so that the hardware check can itself be run with no GPU.
// A process's memory is the folder $HOME/cuda/PID, with the MiB in its file "size". The
// memory is in use for as long as any process has a lock on its file "lock".
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

struct handle {
	int pid;
	char rest[60];
};

static const char *path(int pid, const char *name) {
	static char text[4096];
	snprintf(text, sizeof text, "%s/cuda/%d/%s", getenv("HOME"), pid, name);
	return text;
}

static int use(int pid) { return flock(open(path(pid, "lock"), O_CREAT | O_RDONLY, 0666), LOCK_SH); }

int cuInit(void) { return open("/dev/nvidia0", O_RDWR) < 0; }

int cuMemAlloc_v2(void *block, size_t size) {
	mkdir(path(getpid(), ""), 0777);
	FILE *file = fopen(path(getpid(), "size"), "w");
	fprintf(file, "%zu", size >> 20);
	return fclose(file) || use(getpid());
}

int cuIpcGetMemHandle(struct handle *handle) {
	handle->pid = getpid();
	return 0;
}

int cuIpcOpenMemHandle(void *block, struct handle handle) { return use(handle.pid); }

int cuMemGetInfo_v2(size_t *free, size_t *total) {
	FILE *smi = popen("nvidia-smi -i 0 --query-gpu=memory.free,memory.total --format=csv,noheader,nounits", "r");
	int read = fscanf(smi, "%zu, %zu", free, total);
	*free <<= 20;
	*total <<= 20;
	return pclose(smi) || read != 2;
}

int cuDeviceGet(void) { return 0; }
int cuDevicePrimaryCtxRetain(void) { return 0; }
int cuCtxSetCurrent(void) { return 0; }
int cuCtxSynchronize(void) { return 0; }
int cuMemsetD8_v2(void) { return 0; }
int cuModuleLoadData(void) { return 0; }
int cuModuleGetFunction(void) { return 0; }
int cuLaunchKernel(void) { return 0; }
