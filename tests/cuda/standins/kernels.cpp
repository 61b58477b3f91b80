// Modules and launches. A kernel's own source runs on the host, with a fibre for each thread of a
// block, and every access that it makes is checked.

#include <dlfcn.h>
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <utility>

#include "kernel_table.hpp"
#include "standin.hpp"

using namespace standin;

constexpr unsigned MAX_THREADS = 1024, MAX_GRID_Y = 65535, STACK_BYTES = 64 << 10;
// The least that a GPU moves to or from its memory.
constexpr size_t SECTOR_BYTES = 32;

Index threadIdx, blockIdx, blockDim, gridDim;

// An allocation that the running kernel has a pointer into, and the parts that it has used.
struct Reach {
    const char *start, *end;
    const char *lowest[2], *highest[2];
    // Empty unless launches are counted.
    std::vector<bool> sectors[2];
};

struct Fibre {
    jmp_buf place;
    bool is_made, is_done;
};

static CUfunction kernel;
static void *const *arguments;
static auto &reaches = *new std::vector<Reach>;
static Fibre fibres[MAX_THREADS], *fibre;
static jmp_buf scheduler;
static size_t moved_bytes;

[[gnu::noinline]] static void count_sectors(Reach &reach, const char *start, size_t bytes, Use use) {
    for (size_t at = (start - reach.start) / SECTOR_BYTES; reach.start + at * SECTOR_BYTES < start + bytes; ++at) {
        if (!reach.sectors[use][at]) moved_bytes += SECTOR_BYTES;
        reach.sectors[use][at] = true;
    }
}

[[gnu::noinline]] static void fail_out_of_bounds() { fail(std::string("an access is out of bounds in the kernel ") + kernel->name); }

// Kernels spend most of their time here, so what is rare stays out of line.
static void check_access(const void *address, size_t bytes, Use use) {
    if (!is_host_view(address)) return;
    auto *start = static_cast<const char *>(address);
    for (Reach &reach : reaches) {
        if (start < reach.start || start + bytes > reach.end) continue;
        reach.lowest[use] = std::min(reach.lowest[use], start);
        reach.highest[use] = std::max(reach.highest[use], start + bytes);
        if (!reach.sectors[use].empty()) count_sectors(reach, start, bytes, use);
        return;
    }
    fail_out_of_bounds();
}

#define HOOKS(bytes)                                                              \
    void __tsan_read##bytes(void *at) { check_access(at, bytes, READ); }          \
    void __tsan_write##bytes(void *at) { check_access(at, bytes, WRITE); }

extern "C" {
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
void __tsan_read_range(void *at, size_t bytes) { check_access(at, bytes, READ); }
void __tsan_write_range(void *at, size_t bytes) { check_access(at, bytes, WRITE); }
void __tsan_init() {}
}

// Unlike swapcontext, these jumps make no system call.
void __syncthreads() {
    if (!_setjmp(fibre->place)) _longjmp(scheduler, 1);
}

// Only one thread runs at a time.
void __threadfence() {}

unsigned atomicInc(unsigned *count, unsigned last) {
    check_access(count, sizeof *count, WRITE);
    return std::exchange(*count, *count >= last ? 0 : *count + 1);
}

unsigned atomicOr(unsigned *word, unsigned bits) {
    check_access(word, sizeof *word, WRITE);
    return std::exchange(*word, *word | bits);
}

static void run_threads() {
    for (;;) {
        kernel->call(arguments);
        fibre->is_done = true;
        __syncthreads();
    }
}

// Runs a thread until its next barrier, or its end.
static void resume(unsigned thread) {
    threadIdx = {thread % blockDim.x, thread / blockDim.x, 0};
    fibre = &fibres[thread];
    if (_setjmp(scheduler)) return;
    if (fibre->is_made) _longjmp(fibre->place, 1);
    fibre->is_made = true;
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {new char[STACK_BYTES], 0, STACK_BYTES};
    makecontext(&context, run_threads, 0);
    setcontext(&context);
}

// Blocks and threads take turns from the last to the first, which is not what a missing barrier hopes for.
static void run_grid() {
    for (size_t block = size_t(gridDim.x) * gridDim.y; block--;) {
        blockIdx = {unsigned(block % gridDim.x), unsigned(block / gridDim.x), 0};
        unsigned threads = blockDim.x * blockDim.y;
        std::for_each_n(fibres, threads, [](Fibre &each) { each.is_done = false; });
        for (unsigned left = threads; left;) {
            for (unsigned thread = threads; thread--;) {
                if (fibres[thread].is_done) continue;
                resume(thread);
                left -= fibres[thread].is_done;
            }
        }
    }
}

// Keeps the first launch of each form for race_check.cpp.
static void record(const std::string &directory, const std::string &form, const std::vector<char> &buffer) {
    RecordedLaunch launch{gridDim, blockDim, buffer.size()};
    std::string header(reinterpret_cast<char *>(&launch), sizeof launch);
    std::string path = directory + "/" + kernel->name + "-" + std::to_string(std::hash<std::string>()(header + form)) + ".launch";
    FILE *file = fopen(path.c_str(), "wx");
    if (!file) return;
    auto write = [&](const void *start, size_t bytes) { require(fwrite(start, bytes, 1, file), "cannot record a launch"); };
    write(&launch, sizeof launch);
    write(kernel->name, strlen(kernel->name) + 1);
    write(buffer.data(), buffer.size());
    for (const Reach &reach : reaches) {
        RecordedAllocation allocation{uintptr_t(reach.start), size_t(reach.end - reach.start)};
        write(&allocation, sizeof allocation);
        write(reach.start, allocation.bytes);
    }
    fclose(file);
}

// Pointers in `buffer` become the host's views.
static void run(CUfunction function, std::vector<char> buffer) {
    std::vector<void *> unpacked;
    auto offsets = function->offsets();
    require(offsets.back() <= buffer.size(), "a kernel got too few arguments");
    require(offsets.back() == buffer.size(), "a kernel got too many arguments");
    // The arguments, but of a pointer only whether it is null.
    std::string form;
    reaches.clear();
    for (unsigned index = 0; index < function->count; ++index) {
        auto [size, alignment, target_alignment] = function->parameters[index];
        unpacked.push_back(&buffer[offsets[index]]);
        auto **pointer = static_cast<const char **>(unpacked.back());
        form += target_alignment ? std::to_string(!*pointer) : std::string(&buffer[offsets[index]], size);
        if (!target_alignment || !*pointer) continue;
        require(uintptr_t(*pointer) % target_alignment == 0, "a kernel got a misaligned pointer");
        Allocation allocation = allocation_of(*pointer, function->name);
        const char *start = allocation.start + host_offset(), *end = start + allocation.bytes;
        std::vector<bool> sectors(is_counting() ? allocation.bytes / SECTOR_BYTES + 1 : 0);
        reaches.push_back({start, end, {end, end}, {start, start}, {sectors, sectors}});
        *pointer += host_offset();
    }
    kernel = function, arguments = unpacked.data(), moved_bytes = 0;
    if (const char *directory = getenv("STANDIN_RECORD")) record(directory, form, buffer);
    if (!is_dry()) run_grid();
    count_launch(function->name, moved_bytes);
    for (const Reach &reach : reaches) {
        for (Use use : {READ, WRITE}) {
            ptrdiff_t bytes = reach.highest[use] - reach.lowest[use];
            if (bytes > 0) note_access(reach.lowest[use] - host_offset(), bytes, use);
        }
    }
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks_x, unsigned blocks_y, unsigned blocks_z, unsigned threads_x,
                        unsigned threads_y, unsigned threads_z, unsigned shared_bytes, CUstream stream, void **parameters,
                        void **extra) {
    require(blocks_z == 1 && threads_z == 1 && !shared_bytes && !parameters, "this form of launch is not covered");
    if (!blocks_x || blocks_x > INT32_MAX || !blocks_y || blocks_y > MAX_GRID_Y) return CUDA_ERROR_INVALID_VALUE;
    if (!threads_x || !threads_y || size_t(threads_x) * threads_y > MAX_THREADS) return CUDA_ERROR_INVALID_VALUE;
    const char *start = nullptr;
    size_t bytes = 0;
    for (; *extra != CU_LAUNCH_PARAM_END; extra += 2) {
        if (*extra == CU_LAUNCH_PARAM_BUFFER_POINTER) start = static_cast<char *>(extra[1]);
        else if (*extra == CU_LAUNCH_PARAM_BUFFER_SIZE) bytes = *static_cast<size_t *>(extra[1]);
        else return CUDA_ERROR_INVALID_VALUE;
    }
    enqueue(stream, function->name, [=, buffer = std::vector(start, start + bytes)] {
        gridDim = {blocks_x, blocks_y, 1}, blockDim = {threads_x, threads_y, 1};
        run(function, buffer);
    });
    return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    forbid_in_capture("cuModuleLoadData");
    auto *magic = static_cast<const char *>(image);
    if (strcmp(magic, IMAGE_MAGIC)) return CUDA_ERROR_INVALID_IMAGE;
    auto after = [](const char *field) { return field + strlen(field) + 1; };
    const char *architecture = after(magic), *defines = after(architecture), *source = after(defines);
    int major, minor;
    cuDeviceGetAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, current_device());
    cuDeviceGetAttribute(&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, current_device());
    if (atoi(architecture) / 10 != major || atoi(architecture) % 10 > minor) return CUDA_ERROR_NO_BINARY_FOR_GPU;

    if (const char *directory = getenv("STANDIN_RECORD")) std::ofstream(std::string(directory) + "/source.cu") << source;
    Dl_info self;
    dladdr(reinterpret_cast<void *>(run_threads), &self);
    std::string home = std::filesystem::canonical(self.dli_fname).parent_path();
    std::string library = home + "/modules/" + std::to_string(std::hash<std::string>()(std::string(defines) + source));
    FILE *compiler = popen(("'" + home + "/compile-module' '" + library + "'" + defines).c_str(), "w");
    require(compiler && fputs(source, compiler) >= 0 && pclose(compiler) == 0, "the kernels do not compile for the host");
    *module = static_cast<CUmodule>(dlopen(library.c_str(), RTLD_NOW));
    if (!*module) fail(dlerror());
    return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    *function = static_cast<CUfunction>(dlsym(module, ("standin_" + std::string(name)).c_str()));
    return *function ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}
