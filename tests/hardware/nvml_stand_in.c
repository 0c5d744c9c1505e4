// The few NVML calls that fitserve makes, answered from a file that NVML_STAND_IN names.
// Its first line is the result of initializing. Each further line is a GPU:
//   handle-result pci-result memory-result bus-id total free name

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum { SUCCESS = 0, UNINITIALIZED = 1, INVALID_ARGUMENT = 2 };
enum { CLOCK_MEM = 2 };

typedef struct {
    char legacy_bus_id[16];
    unsigned domain, bus, device, device_id, subsystem_id;
    char bus_id[32];
} PciInfo;

typedef struct {
    unsigned long long total, free, used;
} Memory;

typedef struct {
    int handle_result, pci_result, memory_result;
    char bus_id[32];
    unsigned long long total, free;
    char name[64];
} Gpu;

static Gpu gpus[8];
static unsigned count;
static int initialized;

static int reread(void) {
    FILE * file = fopen(getenv("NVML_STAND_IN"), "r");
    int result = UNINITIALIZED;
    count = 0;
    if (fscanf(file, "%d", &result) == 1) {
        for (Gpu * g = gpus; count < 8; g++, count++) {
            if (fscanf(file, "%d %d %d %31s %llu %llu %63[^\n]", &g->handle_result, &g->pci_result, &g->memory_result,
                       g->bus_id, &g->total, &g->free, g->name) != 7) {
                break;
            }
        }
    }
    fclose(file);
    return result;
}

int nvmlInitWithFlags(unsigned flags) {
    int result = reread();
    initialized = result == SUCCESS;
    return result;
}

int nvmlDeviceGetCount_v2(unsigned * out) {
    reread();
    *out = count;
    return initialized ? SUCCESS : UNINITIALIZED;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Gpu ** out) {
    if (index >= count) {
        return INVALID_ARGUMENT;
    }
    *out = &gpus[index];
    return gpus[index].handle_result;
}

int nvmlDeviceGetName(Gpu * gpu, char * out, unsigned length) {
    snprintf(out, length, "%s", gpu->name);
    return SUCCESS;
}

int nvmlDeviceGetPciInfo_v3(Gpu * gpu, PciInfo * out) {
    strcpy(out->bus_id, gpu->bus_id);
    return gpu->pci_result;
}

int nvmlDeviceGetMemoryInfo(Gpu * gpu, Memory * out) {
    *out = (Memory){gpu->total, gpu->free, gpu->total - gpu->free};
    return gpu->memory_result;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char * bus_id, Gpu ** out) {
    reread();
    for (Gpu * g = gpus; g < gpus + count; g++) {
        if (g->pci_result == SUCCESS && strcasecmp(strchr(g->bus_id, ':'), strchr(bus_id, ':')) == 0) {
            *out = g;
            return g->handle_result;
        }
    }
    return INVALID_ARGUMENT;
}

// Every card has the memory of an RTX 3090.
int nvmlDeviceGetMaxClockInfo(Gpu * gpu, unsigned clock, unsigned * megahertz) {
    *megahertz = clock == CLOCK_MEM ? 9751 : 2100;
    return gpu->memory_result;
}

int nvmlDeviceGetMemoryBusWidth(Gpu * gpu, unsigned * bits) {
    *bits = 384;
    return gpu->memory_result;
}
