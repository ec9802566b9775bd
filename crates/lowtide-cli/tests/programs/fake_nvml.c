/* Stands in for NVML, to test what `lowtide watch` makes of each kind of answer. It is no evidence about real GPUs.
 *
 * Its card's memory grows by 64 MiB a second, of which half belongs to process FAKE_ID. With FAKE_WITHHELD the process
 * is listed without a figure. With FAKE_REFUSALS=N
 * the first and then every Nth sample is refused. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

struct memory {
    unsigned version;
    uint64_t total, reserved, free, used;
};

struct process {
    unsigned id;
    uint64_t bytes;
    unsigned instances[2];
};

static double start;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static uint64_t used(void) { return (uint64_t)((500 + 64 * (now() - start)) * (1 << 20)); }

/* The processes are the first thing that a sample asks for. */
static int samples;

static int status(void) { return getenv("FAKE_REFUSALS") && (samples - 1) % atoi(getenv("FAKE_REFUSALS")) == 0 ? 4 : 0; }

int nvmlInit_v2(void) { return start = now(), 0; }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { return *count = 1, 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **device) { return *device = &start, 0; }
int nvmlDeviceGetHandleByPciBusId_v2(const char *id, void **device) { return *device = &start, 0; }
int nvmlDeviceGetMemoryInfo_v2(void *device, struct memory *memory) { return memory->used = used(), status(); }

/* It is a T4. */
int nvmlDeviceGetName(void *device, char *name, unsigned capacity) { return strcpy(name, "Tesla T4"), 0; }
int nvmlDeviceGetCudaComputeCapability(void *device, int *major, int *minor) { return *major = 7, *minor = 5, 0; }
int nvmlDeviceGetNumGpuCores(void *device, unsigned *cores) { return *cores = 2560, 0; }

int nvmlDeviceGetComputeRunningProcesses_v3(void *device, unsigned *count, struct process *processes) {
    processes[0] = (struct process){atoi(getenv("FAKE_ID")), getenv("FAKE_WITHHELD") ? UINT64_MAX : used() / 2};
    return *count = 1, samples++, status();
}
