/* Stands in for the CUDA driver, far enough to run a model that needs no kernel. It says on standard error when it is
 * started and when the stack limit is set. It is no evidence about real GPUs. */
#include <stdio.h>
#include <stdlib.h>

static int is_started, users;

int cuInit(void) { return fputs("driver started\n", stderr), is_started = 1, 0; }
int cuDriverGetVersion(int *version) { return *version = 13000, 0; }
int cuDeviceGetCount(int *count) { return *count = 1, is_started ? 0 : 3; }
int cuDeviceTotalMem_v2(size_t *bytes) { return *bytes = 1 << 30, 0; }
int cuMemGetAllocationGranularity(size_t *bytes) { return *bytes = 2 << 20, 0; }
int cuMemHostAlloc(void **address, size_t bytes) { return *address = malloc(bytes), 0; }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { return *active = users > 0, 0; }
int cuDevicePrimaryCtxRetain(void) { return users++, 0; }
int cuDevicePrimaryCtxRelease_v2(void) { return users--, 0; }
int cuCtxGetLimit(size_t *bytes) { return *bytes = 1024, 0; }
int cuCtxSetLimit(int limit, size_t bytes) { return fprintf(stderr, "stack limit %zu\n", bytes), 0; }

/* It is an A100. */
int cuDeviceGetAttribute(int *value, int attribute) {
    static const int values[128] = {[16] = 108, [39] = 2048, [75] = 8, [97] = 163 << 10, [102] = 1};
    return *value = values[attribute], 0;
}

#define SUCCEEDS(name) \
    int name(void) { return 0; }

SUCCEEDS(cuCtxPopCurrent_v2)
SUCCEEDS(cuCtxPushCurrent_v2)
SUCCEEDS(cuDeviceGet)
SUCCEEDS(cuDeviceGetName)
SUCCEEDS(cuDeviceGetPCIBusId)
SUCCEEDS(cuEventCreate)
SUCCEEDS(cuEventRecord)
SUCCEEDS(cuGraphCreate)
SUCCEEDS(cuGraphInstantiateWithFlags)
SUCCEEDS(cuGraphLaunch)
SUCCEEDS(cuMemAddressReserve)
SUCCEEDS(cuMemHostGetDevicePointer_v2)
SUCCEEDS(cuStreamCreate)
SUCCEEDS(cuStreamSynchronize)
SUCCEEDS(cuThreadExchangeStreamCaptureMode)
