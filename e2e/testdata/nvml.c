// A stand-in for libnvidia-ml.so.1, under which the real nvidia-smi runs with no GPU.
// It has two GPUs, GPU-aaaa and GPU-bbbb, and answers from the environment:
//
//   NVML_USED0, NVML_USED1   MiB in use, "[N/A]", "[GPU is lost]" or "[GPU requires reset]"
//   NVML_APPS                a line for each process: "UUID, PID, MIB[, C|G|C+G]"
//   NVML_IDLE                if set, the first GPU is not busy either
//   NVML_NAME                the name of every process
//
// A PID of "[N/A]" makes that GPU's lists fail. nvidia-smi gets handles and lists
// through a table that is not documented, which is why its version is pinned.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SUCCESS = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, GPU_IS_LOST = 15, RESET_REQUIRED = 16 };
enum { TOTAL_MIB = 40960 };

struct gpu {
	const char *uuid, *used_variable;
	unsigned bus, busy;
};

static struct gpu gpus[] = {
	{"GPU-aaaa", "NVML_USED0", 0x07, 90},
	{"GPU-bbbb", "NVML_USED1", 0x0f, 0},
};

static const char *variable(const char *name, const char *otherwise) {
	const char *value = getenv(name);
	return value && *value ? value : otherwise;
}

static int put_text(char *to, unsigned size, const char *text) {
	snprintf(to, size, "%s", text);
	return SUCCESS;
}

static int put_number(unsigned *to, unsigned number) {
	*to = number;
	return SUCCESS;
}

int nvmlInit_v2(void) { return SUCCESS; }
int nvmlInitWithFlags(unsigned flags) { return SUCCESS; }
int nvmlShutdown(void) { return SUCCESS; }
int nvmlEventSetCreate(void **set) { return SUCCESS; }
int nvmlEventSetFree(void *set) { return SUCCESS; }
int nvmlSystemGetDriverVersion(char *to, unsigned size) { return put_text(to, size, "535.261.03"); }
int nvmlSystemGetCudaDriverVersion_v2(unsigned *to) { return put_number(to, 12020); }
int nvmlDeviceGetCount_v2(unsigned *to) { return put_number(to, 2); }
int nvmlDeviceGetIndex(struct gpu *gpu, unsigned *to) { return put_number(to, gpu - gpus); }
int nvmlDeviceGetMinorNumber(struct gpu *gpu, unsigned *to) { return put_number(to, gpu - gpus); }
int nvmlDeviceGetPersistenceMode(struct gpu *gpu, unsigned *to) { return put_number(to, 1); }
int nvmlDeviceGetUUID(struct gpu *gpu, char *to, unsigned size) { return put_text(to, size, gpu->uuid); }
int nvmlDeviceGetName(struct gpu *gpu, char *to, unsigned size) { return put_text(to, size, "NVIDIA A100"); }

const char *nvmlErrorString(int code) {
	return code == GPU_IS_LOST ? "GPU is lost" : code == RESET_REQUIRED ? "GPU requires reset" : "Not Supported";
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, struct gpu **to) {
	if (index >= 2)
		return INVALID_ARGUMENT;
	*to = &gpus[index];
	return SUCCESS;
}

int nvmlDeviceGetUtilizationRates(struct gpu *gpu, unsigned rates[2]) {
	rates[1] = 0;
	return put_number(rates, getenv("NVML_IDLE") ? 0 : gpu->busy);
}

struct pci {
	char short_address[16];
	unsigned domain, bus, device, device_id, subsystem_id;
	char address[32];
};

int nvmlDeviceGetPciInfo_v3(struct gpu *gpu, struct pci *to) {
	*to = (struct pci){.bus = gpu->bus};
	snprintf(to->short_address, sizeof to->short_address, "0000:%02X:00.0", gpu->bus);
	snprintf(to->address, sizeof to->address, "00000000:%02X:00.0", gpu->bus);
	return SUCCESS;
}

static int is_lost(struct gpu *gpu) { return strstr(variable(gpu->used_variable, ""), "lost") != NULL; }

struct memory {
	unsigned version;
	uint64_t total, reserved, free, used;
};

int nvmlDeviceGetMemoryInfo_v2(struct gpu *gpu, struct memory *to) {
	const char *used = variable(gpu->used_variable, "0");
	if (strstr(used, "reset"))
		return RESET_REQUIRED;
	if (used[0] == '[')
		return is_lost(gpu) ? GPU_IS_LOST : NOT_SUPPORTED;
	to->total = (uint64_t)TOTAL_MIB << 20;
	to->reserved = 0;
	to->used = (uint64_t)atoi(used) << 20;
	to->free = to->total - to->used;
	return SUCCESS;
}

struct process {
	unsigned pid;
	uint64_t memory;
	unsigned gpu_instance, compute_instance;
	uint64_t protected_memory;
	char name[4096];
};

static int list(struct gpu *gpu, char kind, unsigned *count, struct process *to) {
	if (is_lost(gpu))
		return GPU_IS_LOST;
	*count = 0;
	char *lines = strdup(variable("NVML_APPS", ""));
	for (char *line = strtok(lines, "\n"); line; line = strtok(NULL, "\n")) {
		char uuid[16] = "", pid[16] = "", mib[16] = "", kinds[4] = "C";
		sscanf(line, "%15[^,], %15[^,], %15[^,], %3s", uuid, pid, mib, kinds);
		if (strcmp(uuid, gpu->uuid) != 0)
			continue;
		if (pid[0] == '[')
			return NOT_SUPPORTED;
		if (!strchr(kinds, kind))
			continue;
		struct process *p = &to[(*count)++];
		*p = (struct process){.pid = atoi(pid), .gpu_instance = -1, .compute_instance = -1};
		p->memory = mib[0] == '[' ? UINT64_MAX : (uint64_t)atoi(mib) << 20;
		put_text(p->name, sizeof p->name, variable("NVML_NAME", "program"));
	}
	return SUCCESS;
}

static int list_compute(struct gpu *gpu, unsigned *count, struct process *to) { return list(gpu, 'C', count, to); }
static int list_mps(struct gpu *gpu, unsigned *count, struct process *to) { return list(gpu, 'M', count, to); }
static int list_graphics(struct gpu *gpu, unsigned *count, struct process *to) { return list(gpu, 'G', count, to); }

// The table's other entries that take a GPU ask for something that this library does not have.
static int any_other(void *first) { return first == &gpus[0] || first == &gpus[1] ? NOT_SUPPORTED : SUCCESS; }

int nvmlInternalGetExportTable(void **to, const void *id) {
	enum { ENTRIES = 320 };
	static void *table[ENTRIES] = {
		[1 ... ENTRIES - 1] = any_other,
		[0] = (void *)(ENTRIES * sizeof(void *)),
		[81] = nvmlDeviceGetHandleByIndex_v2,
		[213] = list_compute,
		[214] = list_mps,
		[215] = list_graphics,
	};
	*to = table;
	return SUCCESS;
}
