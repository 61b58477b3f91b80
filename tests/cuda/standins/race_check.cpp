// Runs recorded launches again under ThreadSanitizer, with a real thread for each thread of a block.
// Usage: race_check LIBRARY COPY-OF-LIBRARY LAUNCH...
//
// Two multiprocessors take the blocks like the squares of a chessboard, so each block runs beside its
// neighbours. Each has a copy of the library, since the shared memory is in that.

#include <dlfcn.h>
#include <linux/futex.h>
#include <sanitizer/tsan_interface.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <climits>
#include <cstdio>
#include <deque>
#include <fstream>
#include <map>
#include <thread>
#include <utility>

#include "kernel_table.hpp"

constexpr unsigned PROCESSORS = 2, MAX_THREADS = 256;

thread_local Index threadIdx, blockIdx;
Index blockDim, gridDim;

// All of the standard library's barriers share some atomics, which would order threads that nothing else
// does and hide their races. ThreadSanitizer sees no order in this one but what it is told.
class Barrier {
    static constexpr uint64_t MEMBER = 1ul << 32;
    static constexpr auto RELAXED = std::memory_order_relaxed;
    // Members in the upper half, and those that have arrived in the lower.
    std::atomic<uint64_t> counts;
    std::atomic<unsigned> phase = 0;
    char even_and_odd[2];

    unsigned arrive(uint64_t change) {
        unsigned own = phase.load(RELAXED);
        __tsan_release(&even_and_odd[own % 2]);
        uint64_t now = counts.fetch_add(change, RELAXED) + change;
        if (now % MEMBER == now / MEMBER) {
            counts.fetch_sub(now % MEMBER, RELAXED);
            phase.fetch_add(1, RELAXED);
            syscall(SYS_futex, &phase, FUTEX_WAKE_PRIVATE, INT_MAX);
        }
        return own;
    }

public:
    explicit Barrier(unsigned members) : counts(members * MEMBER) {}

    void arrive_and_drop() { arrive(-MEMBER); }

    void arrive_and_wait() {
        unsigned own = arrive(1);
        while (phase.load(RELAXED) == own) syscall(SYS_futex, &phase, FUTEX_WAIT_PRIVATE, own, nullptr);
        __tsan_acquire(&even_and_odd[own % 2]);
    }
};

static thread_local Barrier *block_barrier;
static thread_local bool has_fenced;
static thread_local unsigned *last_atomic;

void __syncthreads() { block_barrier->arrive_and_wait(); }

// CUDA's atomics order nothing unless there is a fence on each side, and ThreadSanitizer ignores fences.
void __threadfence() {
    if (last_atomic) __tsan_acquire(last_atomic);
    has_fenced = true;
}

static std::atomic_ref<unsigned> begin_atomic(unsigned *word) {
    if (std::exchange(has_fenced, false)) __tsan_release(word);
    return std::atomic_ref(*(last_atomic = word));
}

unsigned atomicInc(unsigned *count, unsigned last) {
    auto atomic = begin_atomic(count);
    unsigned old = 0;
    while (!atomic.compare_exchange_weak(old, old >= last ? 0 : old + 1, std::memory_order_relaxed)) {}
    return old;
}

unsigned atomicOr(unsigned *word, unsigned bits) { return begin_atomic(word).fetch_or(bits, std::memory_order_relaxed); }

struct Launch {
    const CUfunc_st *kernels[PROCESSORS];
    std::string buffer;
    std::vector<void *> arguments;
    // By their recorded addresses.
    std::map<unsigned long, std::string> allocations;
    std::deque<Barrier> in_block, between_blocks;

    Launch(const char *path, void *const *libraries) {
        std::ifstream file(path, std::ios::binary);
        auto read = [&](auto &value) { return bool(file.read(reinterpret_cast<char *>(&value), sizeof value)); };
        auto bytes = [&](size_t count) {
            std::string text(count, 0);
            file.read(text.data(), count);
            return text;
        };
        RecordedLaunch launch;
        std::string name;
        if (!read(launch) || !getline(file, name, '\0') || launch.block.x * launch.block.y > MAX_THREADS) abort();
        gridDim = launch.grid, blockDim = launch.block, buffer = bytes(launch.argument_bytes);
        for (RecordedAllocation each; read(each);) allocations[each.address] = bytes(each.bytes);
        for (unsigned at = 0; at < PROCESSORS; ++at) {
            kernels[at] = static_cast<CUfunc_st *>(dlsym(libraries[at], ("standin_" + name).c_str()));
            between_blocks.emplace_back(threads());
        }
        for (unsigned block = 0; block < gridDim.x * gridDim.y; ++block) in_block.emplace_back(threads());
        auto offsets = kernels[0]->offsets();
        for (unsigned index = 0; index < kernels[0]->count; ++index) {
            auto *address = static_cast<unsigned long *>(arguments.emplace_back(&buffer[offsets[index]]));
            if (!kernels[0]->parameters[index].target_alignment || !*address) continue;
            auto &[start, contents] = *std::prev(allocations.upper_bound(*address));
            *address += uintptr_t(contents.data()) - start;
        }
        // A report follows the name of its kernel.
        fprintf(stderr, "kernel %s\n", name.c_str());
    }

    static unsigned threads() { return blockDim.x * blockDim.y; }

    void run(unsigned processor, unsigned thread) {
        threadIdx = {thread % blockDim.x, thread / blockDim.x, 0};
        for (unsigned block = 0; thread < threads() && block < in_block.size(); ++block) {
            blockIdx = {block % gridDim.x, block / gridDim.x, 0};
            if ((blockIdx.x + blockIdx.y) % PROCESSORS != processor) continue;
            block_barrier = &in_block[block], has_fenced = false, last_atomic = nullptr;
            kernels[processor]->call(arguments.data());
            block_barrier->arrive_and_drop();
            between_blocks[processor].arrive_and_wait();
        }
    }
};

int main(int count, char **words) {
    void *libraries[PROCESSORS];
    for (unsigned at = 0; at < PROCESSORS; ++at) {
        if (!(libraries[at] = dlopen(words[1 + at], RTLD_NOW))) return fprintf(stderr, "%s\n", dlerror()), 1;
    }
    Launch *current = nullptr;
    Barrier all(PROCESSORS * MAX_THREADS + 1);
    std::vector<std::jthread> threads;
    for (unsigned thread = 0; thread < PROCESSORS * MAX_THREADS; ++thread) {
        threads.emplace_back([&, thread] {
            for (; all.arrive_and_wait(), current; all.arrive_and_wait()) current->run(thread / MAX_THREADS, thread % MAX_THREADS);
        });
    }
    for (int word = 1 + PROCESSORS; word < count; ++word) {
        Launch launch(words[word], libraries);
        current = &launch;
        all.arrive_and_wait();
        all.arrive_and_wait();
    }
    current = nullptr;
    all.arrive_and_wait();
}
