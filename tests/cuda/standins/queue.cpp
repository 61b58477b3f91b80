#include "queue.hpp"

#include <condition_variable>
#include <deque>
#include <map>
#include <thread>

#include "standin.hpp"

using namespace standin;

// Work that nobody asks about still runs in the end: another rank may be waiting for it.
constexpr std::chrono::milliseconds IDLE(50);
constexpr std::chrono::milliseconds LONGEST_REST(5);

struct Access {
    const char *start, *end, *name;
    Use use;
    int lane;
    uint64_t tick;
};

// Never destroyed: the device's thread outlives main.
static auto &mutex = *new std::mutex;
static auto &asked = *new std::condition_variable, &answered = *new std::condition_variable;
static auto &queue = *new std::deque<Work>;
static auto &history = *new std::map<const char *, std::vector<Access>>;
static uint64_t submitted, demanded, finished;
static thread_local const Work *running;

static void serve() {
    std::unique_lock lock(mutex);
    for (;; ++finished) {
        while (finished >= demanded) {
            answered.notify_all();
            if (asked.wait_for(lock, IDLE) == std::cv_status::timeout) demanded = submitted;
        }
        Work work = std::move(queue.front());
        queue.pop_front();
        lock.unlock();
        running = &work;
        work.run();
        work.run = nullptr;
        lock.lock();
    }
}

uint64_t standin::submit(Work work) {
    std::lock_guard lock(mutex);
    if (submitted == 0) std::thread(serve).detach();
    queue.push_back(std::move(work));
    return ++submitted;
}

bool standin::is_over(uint64_t ticket) {
    std::lock_guard lock(mutex);
    if (ticket > demanded) demanded = ticket, asked.notify_one();
    return finished >= ticket;
}

void standin::rest_until_over(uint64_t ticket) {
    std::unique_lock lock(mutex);
    answered.wait_for(lock, LONGEST_REST, [=] { return finished >= ticket; });
}

void standin::note_access(const char *start, size_t bytes, Use use) {
    require(running, "device memory was touched outside queued work");
    auto &accesses = history[allocation_of(start, running->name).start];
    std::erase_if(accesses, [](const Access &old) { return old.tick <= running->seen[old.lane]; });
    for (const Access &old : accesses) {
        bool conflicts = old.start < start + bytes && start < old.end && (use == WRITE || old.use == WRITE);
        if (conflicts && old.tick > running->clock[old.lane]) {
            fail(std::string("a race: no event orders ") + running->name + " after " + old.name + " on another stream");
        }
    }
    accesses.push_back({start, start + bytes, running->name, use, running->lane, running->clock[running->lane]});
}
