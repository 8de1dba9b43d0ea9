// usage: gpujob GPU MIB [fork | thread | ioctl=FAULT | release=FAULT]...
//
// Holds memory on a stand-in GPU until it is killed. FAULT is slow, reset, forever or spin.
// The words act in order. After "thread", a second thread does the rest. It allocates only when
// it has set the faults on release, so that a test which sees the memory may signal it.
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>
#include "faults.h"

static int device;
static long mib;

static void check(int result, const char *what)
{
	if (result < 0) {
		perror(what);
		exit(1);
	}
}

static int fault_of(const char *word)
{
	const char *names[] = { [SLOW] = "slow", [UNTIL_RESET] = "reset", [FOR_GOOD] = "forever", [SPIN] = "spin" };
	const char *name = strchr(word, '=');

	for (int i = SLOW; name && i <= SPIN; i++)
		if (!strcmp(name + 1, names[i]))
			return i;
	fprintf(stderr, "gpujob: unknown word %s\n", word);
	exit(2);
}

// Only the first call allocates anything.
static void allocate(void)
{
	static int done;

	if (!done)
		check(ioctl(device, ALLOCATE, mib), "allocate");
	done = 1;
}

static void idle(void)
{
	for (;;)
		pause();
}

static void *act(void *words)
{
	pthread_t thread;

	for (char **word = words; *word; word++) {
		if (!strcmp(*word, "thread")) {
			pthread_create(&thread, NULL, act, word + 1);
			idle();
		} else if (!strcmp(*word, "fork")) {
			allocate();
			if (!fork())
				idle();
		} else if (!strncmp(*word, "ioctl=", strlen("ioctl="))) {
			allocate();
			check(ioctl(device, FAULT_NOW, fault_of(*word)), *word);
		} else {
			check(ioctl(device, FAULT_ON_RELEASE, fault_of(*word)), *word);
		}
	}
	allocate();
	idle();
	return NULL;
}

int main(int argc, char **argv)
{
	char node[32];

	if (argc < 3)
		return 2;
	snprintf(node, sizeof(node), "/dev/nvidia%s", argv[1]);
	mib = atol(argv[2]);
	check(open("/dev/nvidiactl", O_RDWR), "/dev/nvidiactl");
	device = open(node, O_RDWR);
	check(device, node);
	act(argv + 3);
}
