// The driver's devices and contexts. There is one device for each entry of CUDA_VISIBLE_DEVICES,
// or else of STANDIN_DEVICES.

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <sstream>

#include "standin.hpp"

using namespace standin;

struct CUctx_st {
    int device;
};

static std::vector<std::string> devices;
static CUctx_st *primary;
static thread_local CUctx_st *current;

void standin::fail(const std::string &what) {
    fprintf(stderr, "stand-in: %s\n", what.c_str());
    abort();
}

long standin::setting(const char *name, long otherwise) {
    const char *text = getenv(("STANDIN_" + std::string(name)).c_str());
    return text ? atol(text) : otherwise;
}

// A fault may be for one rank only, as in "wrong-product@1".
bool standin::is_planted(const char *fault) {
    static const char *planted = getenv("STANDIN_FAULT"), *rank = getenv("RANK");
    return planted && (!strcmp(planted, fault) || (rank && planted == std::string(fault) + "@" + rank));
}

void standin::trace(const std::string &what) {
    static const bool is_on = setting("TRACE", 0);
    if (is_on) fprintf(stderr, "trace: %s\n", what.c_str());
}

bool standin::is_counting() {
    static const bool is_on = setting("COUNT", 0);
    return is_on;
}

bool standin::is_dry() {
    static const bool is_on = setting("DRY", 0);
    return is_on;
}

void standin::count_launch(const std::string &name, size_t bytes) {
    if (is_counting()) fprintf(stderr, "launch: %s %zu\n", name.c_str(), bytes);
}

void standin::require_context(const char *call) {
    if (!current) fail(std::string(call) + " on a thread with no current context");
}

CUdevice standin::current_device() { return current->device; }

std::string standin::device_name() { return devices.at(current->device); }

CUresult cuInit(unsigned flags) {
    require(flags == 0, "the flags of cuInit must be 0");
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    if (!visible) visible = getenv("STANDIN_DEVICES");
    std::istringstream list(visible ? visible : "0");
    devices.clear();
    for (std::string name; getline(list, name, ',');) devices.push_back(name);
    return devices.empty() || is_planted("no-device") ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *version) {
    *version = setting("DRIVER", 13000);
    return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char **text) {
    *text = error == CUDA_ERROR_NO_DEVICE ? "no CUDA-capable device is detected" : "some other error";
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count) {
    *count = devices.size();
    return devices.empty() ? CUDA_ERROR_NOT_INITIALIZED : CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    if (devices.empty()) return CUDA_ERROR_NOT_INITIALIZED;
    *device = ordinal;
    return ordinal >= 0 && size_t(ordinal) < devices.size() ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetName(char *name, int length, CUdevice device) {
    snprintf(name, length, "Stand-in GPU %s", devices.at(device).c_str());
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    // A second GPU can be of another kind.
    long capability = setting("CAPABILITY", 90);
    if (device == 1) capability = setting("SECOND_CAPABILITY", capability);
    switch (attribute) {
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = capability / 10; return CUDA_SUCCESS;
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = capability % 10; return CUDA_SUCCESS;
        default: fail("this device attribute is not covered");
    }
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    if (!primary) primary = new CUctx_st{device};
    require(primary->device == device, "more than one device in a process is not covered");
    *context = primary;
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
    if (context && context != primary) return CUDA_ERROR_INVALID_CONTEXT;
    current = context;
    return CUDA_SUCCESS;
}

// The real NVRTC asks for this, to use the driver's cache.
CUresult cuGetExportTable(const void **, const CUuuid *) { return CUDA_ERROR_NOT_SUPPORTED; }

// The real cuDNN links to these, and does not call them while it plans.
extern "C" {
#define NOT_COVERED(name) \
    [[gnu::alias("not_covered")]] void name##_() asm(#name);
void not_covered() { fail("a function that only the real cuDNN links to was called"); }
NOT_COVERED(cuModuleUnload) NOT_COVERED(cuTensorMapEncodeIm2col) NOT_COVERED(cuTensorMapEncodeTiled)
}
