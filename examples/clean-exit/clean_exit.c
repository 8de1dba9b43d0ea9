/* The shape of a CUDA program that ends cleanly. step() stands for a short
 * kernel launch followed by cudaStreamSynchronize(), so this needs no GPU. */
#include <signal.h>
#include <stdio.h>
#include <time.h>

static volatile sig_atomic_t stop_signal;

/* No CUDA call is safe here, cudaDeviceReset() least of all. */
static void request_stop(int signal) { stop_signal = signal; }

static void step(void) { nanosleep(&(struct timespec){.tv_nsec = 10000000}, NULL); }

int main(void) {
    struct sigaction action = {.sa_handler = request_stop};
    sigemptyset(&action.sa_mask);
    sigaction(SIGINT, &action, NULL);
    sigaction(SIGTERM, &action, NULL);
    puts("training");
    fflush(stdout);

    long steps = 0;
    for (; !stop_signal; steps++) step();

    printf("saved a checkpoint at step %ld\n", steps);
    return 128 + stop_signal; /* the driver frees the rest */
}
