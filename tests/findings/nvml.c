// A stand-in for NVML, whose GPUs are as $NVML_GPUS says: a word for each, separated by spaces.
// It is built against NVIDIA's header, so ddpl meets the real layouts and constants.
#include <nvml.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_GPUS = 8, HIGHEST_CLOCK = 2000 };

struct nvmlDevice_st {
    char kind[16];
    unsigned long long ecc_errors, events;
};

static struct nvmlDevice_st gpus[MAX_GPUS];
static unsigned int count;

static int is(nvmlDevice_t gpu, const char *kind) { return strcmp(gpu->kind, kind) == 0; }

nvmlReturn_t nvmlInit_v2(void) {
    const char *rest = getenv("NVML_GPUS");
    for (int used; rest && count < MAX_GPUS && sscanf(rest, "%15s%n", gpus[count].kind, &used) == 1; count++)
        rest += used;
    return count ? NVML_SUCCESS : NVML_ERROR_DRIVER_NOT_LOADED;
}

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned int *found) {
    *found = count;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned int index, nvmlDevice_t *gpu) {
    *gpu = &gpus[index];
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t gpu, char *uuid, unsigned int length) {
    snprintf(uuid, length, "GPU-%tx-standin", gpu - gpus);
    return length >= NVML_DEVICE_UUID_V2_BUFFER_SIZE ? NVML_SUCCESS : NVML_ERROR_INSUFFICIENT_SIZE;
}

nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t gpu, nvmlUtilization_t *use) {
    *use = (nvmlUtilization_t){.gpu = is(gpu, "idle") ? 0 : 80, .memory = 5};
    return is(gpu, "mig") ? NVML_ERROR_NOT_SUPPORTED : NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t gpu, nvmlMemory_t *memory) {
    *memory = (nvmlMemory_t){.total = 80ULL << 30, .free = 60ULL << 30, .used = 20ULL << 30};
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetPowerUsage(nvmlDevice_t gpu, unsigned int *milliwatts) {
    *milliwatts = 300000;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetClockInfo(nvmlDevice_t gpu, nvmlClockType_t type, unsigned int *clock) {
    *clock = is(gpu, "hot") ? HIGHEST_CLOCK / 4 : HIGHEST_CLOCK * 9 / 10;
    return type == NVML_CLOCK_SM ? NVML_SUCCESS : NVML_ERROR_INVALID_ARGUMENT;
}

nvmlReturn_t nvmlDeviceGetMaxClockInfo(nvmlDevice_t gpu, nvmlClockType_t type, unsigned int *clock) {
    *clock = HIGHEST_CLOCK;
    return type == NVML_CLOCK_SM ? NVML_SUCCESS : NVML_ERROR_INVALID_ARGUMENT;
}

// A busy GPU is at its power cap.
nvmlReturn_t nvmlDeviceGetCurrentClocksThrottleReasons(nvmlDevice_t gpu, unsigned long long *reasons) {
    *reasons = is(gpu, "idle") ? nvmlClocksEventReasonGpuIdle : nvmlClocksEventReasonSwPowerCap;
    if (is(gpu, "hot"))
        *reasons |= nvmlClocksThrottleReasonHwSlowdown | nvmlClocksThrottleReasonHwThermalSlowdown;
    return NVML_SUCCESS;
}

// All have had errors before the job, and corrected ones in it.
nvmlReturn_t nvmlDeviceGetTotalEccErrors(nvmlDevice_t gpu, nvmlMemoryErrorType_t type,
                                         nvmlEccCounterType_t counter, unsigned long long *errors) {
    *errors = 7 + gpu->ecc_errors;
    if (type == NVML_MEMORY_ERROR_TYPE_CORRECTED) gpu->ecc_errors++;
    if (is(gpu, "faulty")) gpu->ecc_errors = 2;
    return counter == NVML_VOLATILE_ECC ? NVML_SUCCESS : NVML_ERROR_INVALID_ARGUMENT;
}

nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v3(nvmlDevice_t gpu, unsigned int *processes,
                                                     nvmlProcessInfo_t *room) {
    unsigned int places = *processes;
    *processes = is(gpu, "idle") ? 0 : is(gpu, "shared") ? count : 1;
    return places >= *processes ? NVML_SUCCESS : NVML_ERROR_INSUFFICIENT_SIZE;
}

nvmlReturn_t nvmlEventSetCreate(nvmlEventSet_t *set) {
    *set = (nvmlEventSet_t)gpus;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceRegisterEvents(nvmlDevice_t gpu, unsigned long long events, nvmlEventSet_t set) {
    gpu->events = events;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlEventSetWait_v2(nvmlEventSet_t set, nvmlEventData_t *event, unsigned int timeout) {
    for (nvmlDevice_t gpu = gpus; gpu < gpus + count; gpu++)
        if (is(gpu, "faulty") && gpu->events & nvmlEventTypeXidCriticalError) {
            *event = (nvmlEventData_t){.device = gpu, .eventType = gpu->events, .eventData = 48};
            gpu->events = 0;
            return NVML_SUCCESS;
        }
    return NVML_ERROR_TIMEOUT;
}
