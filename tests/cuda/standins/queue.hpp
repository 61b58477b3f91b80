// The device's one thread, and what it knows of the order between streams.
#pragma once

#include <array>
#include <cstdint>
#include <functional>

namespace standin {

constexpr int MAX_STREAMS = 16;

// For each stream, how much of its work is certain to be over. The second half is for the branches
// of graphs, which were streams during the capture.
struct Clock : std::array<uint64_t, 2 * MAX_STREAMS> {
    Clock() : array{} {}

    void join(const Clock &other) {
        for (size_t lane = 0; lane < size(); ++lane) (*this)[lane] = std::max((*this)[lane], other[lane]);
    }
};

struct Work {
    const char *name;
    std::function<void()> run;
    int lane;
    // With this work itself counted.
    Clock clock;
    // What the host had seen end when it queued this.
    Clock seen;
};

// Returns its ticket. Tickets rise from 1.
uint64_t submit(Work work);
// Whether the work with that ticket is over. Asking is what gets it started.
bool is_over(uint64_t ticket);
// Sleeps for a moment, or less if the work ends. The device's thread needs the core more than a host that spins.
void rest_until_over(uint64_t ticket);

}  // namespace standin
