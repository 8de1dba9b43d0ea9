// A stand-in for nvidia-smi 550. It answers CSV queries from the stand-in driver, and resets its GPUs.
// As with the real one, errors go to stdout, and one unknown field fails the whole query.
// It is no script, because a shell blocks in a folder whose NFS server is dead.
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include "faults.h"

#define DRIVER "/proc/driver/nvidia/"
#define UUID "GPU-11111111-2222-3333-4444-%012d"
#define ALL -1

enum { BAD_ARGUMENT = 2, NO_PERMISSION = 4, NOT_FOUND = 6, NO_DRIVER = 9, OTHER_ERROR = 255 };

static void fail(int status, const char *message)
{
	puts(message);
	exit(status);
}

// A GPU is named by its index, its UUID or its bus.
static int find_gpu(const char *name)
{
	char index[16], uuid[64], bus[32];

	for (int gpu = 0; gpu < GPUS; gpu++) {
		sprintf(index, "%d", gpu);
		sprintf(uuid, UUID, gpu);
		sprintf(bus, "0000:%02x:00.0", gpu + 1);
		if (!strcmp(name, index) || !strcmp(name, uuid) || strstr(name, bus))
			return gpu;
	}
	fail(NOT_FOUND, "No devices were found");
	return ALL;
}

static void reset(int gpu)
{
	int control = open(DRIVER "control", O_WRONLY);

	if (control < 0)
		fail(NO_PERMISSION, "Insufficient Permissions");
	if (dprintf(control, "reset %d", gpu) < 0)
		fail(OTHER_ERROR, "The GPU could not be reset: in use by another client, or an unknown error.");
	printf("GPU 00000000:%02x:00.0 was successfully reset.\n", gpu + 1);
}

static void print_field(FILE *row, const char *field, int gpu, int pid, int mib)
{
	if (!strcmp(field, "index"))
		fprintf(row, "%d", gpu);
	else if (!strcmp(field, "pid"))
		fprintf(row, "%d", pid);
	else if (!strcmp(field, "memory.used") || !strcmp(field, "used_memory"))
		fprintf(row, "%d", mib);
	else if (!strcmp(field, "uuid") || !strcmp(field, "gpu_uuid"))
		fprintf(row, UUID, gpu);
	else if (!strcmp(field, "pci.bus_id"))
		fprintf(row, "00000000:%02x:00.0", gpu + 1);
	else if (!strcmp(field, "memory.total"))
		fputs("40960", row);
	else if (!strcmp(field, "name"))
		fputs("NVIDIA A100-SXM4-40GB", row);
	else if (!strcmp(field, "utilization.gpu"))
		fputs("0", row);
	else if (!strcmp(field, "driver_version"))
		fputs("550.163.01", row);
	else if (!strcmp(field, "persistence_mode"))
		fputs("Enabled", row);
	else if (!strcmp(field, "reset_status.reset_required"))
		fputs("No", row);
	else {
		printf("Field \"%s\" is not a valid field to query.\n", field);
		exit(BAD_ARGUMENT);
	}
}

static void print_row(const char *fields, int gpu, int pid, int mib)
{
	char text[1024] = "";
	FILE *row = fmemopen(text, sizeof(text), "w");
	char *rest = strdupa(fields);

	while (rest) {
		print_field(row, strsep(&rest, ","), gpu, pid, mib);
		if (rest)
			fputs(", ", row);
	}
	fclose(row);
	puts(text);
}

// With neither list of fields it prints nothing, but it still asks the driver, and so can hang.
static void query(const char *gpu_fields, const char *app_fields, int only)
{
	int used[GPUS] = { 0 }, gpu, pid, mib;
	FILE *answer = fopen(DRIVER "query", "r");

	while (fscanf(answer, "%d %d %d", &gpu, &pid, &mib) == 3) {
		used[gpu] += mib;
		if (app_fields && pid && (only == ALL || only == gpu))
			print_row(app_fields, gpu, pid, mib);
	}
	for (gpu = 0; gpu < GPUS; gpu++)
		if (gpu_fields && (only == ALL || only == gpu))
			print_row(gpu_fields, gpu, 0, used[gpu]);
}

// The real one opens the node of each GPU that it asks about, and so looks like a holder.
static void open_nodes(int only)
{
	char node[32];

	if (open("/dev/nvidiactl", O_RDWR) < 0)
		fail(NO_DRIVER, "NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver.");
	for (int gpu = 0; gpu < GPUS; gpu++) {
		sprintf(node, "/dev/nvidia%d", gpu);
		if ((only == ALL || only == gpu) && open(node, O_RDWR) < 0)
			fail(NO_PERMISSION, "Insufficient Permissions");
	}
}

int main(int argc, char **argv)
{
	const char *gpu_fields = NULL, *app_fields = NULL;
	int only = ALL, resets = 0;

	for (int i = 1; i < argc; i++) {
		if (strstr(argv[i], "--query-gpu="))
			gpu_fields = strchr(argv[i], '=') + 1;
		else if (strstr(argv[i], "--query-compute-apps="))
			app_fields = strchr(argv[i], '=') + 1;
		else if (!strcmp(argv[i], "-r"))
			resets = 1;
		else if (!strcmp(argv[i], "-i") && i + 1 < argc)
			only = find_gpu(argv[++i]);
	}
	open_nodes(only);
	if (!resets)
		query(gpu_fields, app_fields, only);
	for (int gpu = 0; resets && gpu < GPUS; gpu++)
		if (only == ALL || only == gpu)
			reset(gpu);
}
