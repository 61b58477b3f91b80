// Streams, events, capture and graphs. Only one thread of a process may queue work.

#include <thread>
#include <utility>

#include "queue.hpp"
#include "standin.hpp"

using namespace standin;

struct CUgraph_st {
    std::vector<Work> nodes;
    Clock end;
};

struct CUgraphExec_st : CUgraph_st {};

// A place in a stream, or in a capture.
struct Point {
    Clock clock;
    uint64_t ticket = 0;
    // The capture's number, or 0.
    int capture = 0;
};

struct CUevent_st : Point {
    bool is_timed;
    double time = 0;
};

struct CUstream_st {
    int lane;
    Point live, captured;
};

static std::vector<CUstream> streams;
static Clock seen_by_host;
static uint64_t graph_ticks;
static double device_time;

static struct {
    int number;
    CUstream origin;
    CUgraph graph;
    std::thread::id thread;
} capture;

static CUstream checked(CUstream stream, const char *call) {
    require_context(call);
    if (!stream) fail(std::string(call) + " on the default stream, which is not covered");
    return stream;
}

bool standin::is_capturing(CUstream stream) { return capture.graph && stream->captured.capture == capture.number; }

void standin::forbid_in_capture(const char *call) {
    require_context(call);
    if (capture.graph && capture.thread == std::this_thread::get_id()) fail(std::string(call) + " is illegal during capture");
}

void standin::enqueue(CUstream stream, const char *name, std::function<void()> run) {
    if (is_capturing(checked(stream, name))) {
        ++stream->captured.clock[stream->lane];
        capture.graph->nodes.push_back({name, std::move(run), stream->lane, stream->captured.clock, {}});
        capture.graph->end.join(stream->captured.clock);
        return;
    }
    stream->live.clock.join(seen_by_host);
    ++stream->live.clock[stream->lane];
    stream->live.ticket = submit({name, std::move(run), stream->lane, stream->live.clock, seen_by_host});
}

void standin::spend(float milliseconds) { device_time += milliseconds; }

static bool has_passed(const Point &point) {
    if (!is_over(point.ticket)) return false;
    seen_by_host.join(point.clock);
    return true;
}

static void wait_for(const Point &point) {
    while (!has_passed(point)) rest_until_over(point.ticket);
}

void standin::synchronize_device() {
    for (CUstream stream : streams) wait_for(stream->live);
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    require_context("cuStreamCreate");
    require(flags == CU_STREAM_NON_BLOCKING, "streams that wait for the default one are not covered");
    require(streams.size() < MAX_STREAMS, "too many streams");
    streams.push_back(*stream = new CUstream_st{int(streams.size()), {}, {}});
    return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
    forbid_in_capture("cuStreamSynchronize");
    trace("the host waits for a stream");
    wait_for(checked(stream, "cuStreamSynchronize")->live);
    return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
    require_context("cuEventCreate");
    require(flags == CU_EVENT_DISABLE_TIMING || flags == CU_EVENT_DEFAULT, "these flags of cuEventCreate are not covered");
    *event = new CUevent_st{{}, flags == CU_EVENT_DEFAULT};
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
    delete event;
    return CUDA_SUCCESS;
}

// The first version, which every driver has.
#undef cuEventElapsedTime
extern "C" CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end) {
    if (!start->is_timed || !end->is_timed) return CUDA_ERROR_INVALID_HANDLE;
    if (!has_passed(*start) || !has_passed(*end)) return CUDA_ERROR_NOT_READY;
    *milliseconds = end->time - start->time;
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    if (event->is_timed) enqueue(stream, "an event", [=] { event->time = device_time; });
    static_cast<Point &>(*event) = is_capturing(checked(stream, "cuEventRecord")) ? stream->captured : stream->live;
    return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
    forbid_in_capture("cuEventQuery");
    require(!event->capture, "querying an event that was last recorded in a capture is illegal");
    if (has_passed(*event)) return CUDA_SUCCESS;
    rest_until_over(event->ticket);
    return CUDA_ERROR_NOT_READY;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
    require(flags == CU_EVENT_WAIT_DEFAULT, "flags of cuStreamWaitEvent are not covered");
    if (!event->capture) {
        require(!is_capturing(checked(stream, "cuStreamWaitEvent")), "waiting for work outside the capture is illegal during capture");
        if (is_planted("lost-event")) return CUDA_SUCCESS;
        stream->live.clock.join(event->clock);
        stream->live.ticket = std::max(stream->live.ticket, event->ticket);
        return CUDA_SUCCESS;
    }
    require(capture.graph && event->capture == capture.number, "waiting for an event from a capture that has ended is illegal");
    if (!is_capturing(checked(stream, "cuStreamWaitEvent"))) stream->captured = {{}, 0, capture.number};
    stream->captured.clock.join(event->clock);
    return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
    forbid_in_capture("cuStreamBeginCapture");
    require(mode != CU_STREAM_CAPTURE_MODE_RELAXED, "relaxed capture is not covered");
    capture = {capture.number + 1, checked(stream, "cuStreamBeginCapture"), new CUgraph_st, std::this_thread::get_id()};
    stream->captured = {{}, 0, capture.number};
    return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
    require(capture.graph && stream == capture.origin, "a capture must end on the stream that began it");
    require(stream->captured.clock == capture.graph->end, "a capture ended with work that was not joined");
    *graph = std::exchange(capture.graph, nullptr);
    return CUDA_SUCCESS;
}

CUresult cuGraphInstantiate(CUgraphExec *executable, CUgraph graph, unsigned long long flags) {
    require(flags == 0, "flags of cuGraphInstantiate are not covered");
    *executable = new CUgraphExec_st{*graph};
    return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec graph, CUstream stream) {
    require(!is_capturing(checked(stream, "cuGraphLaunch")), "cuGraphLaunch is illegal during capture");
    trace("a graph is launched");
    stream->live.clock.join(seen_by_host);
    const Clock start = stream->live.clock;
    for (Work node : graph->nodes) {
        Clock within = std::exchange(node.clock, start);
        for (int lane = 0; lane < MAX_STREAMS; ++lane) {
            if (within[lane]) node.clock[MAX_STREAMS + lane] = graph_ticks + within[lane];
        }
        node.lane += MAX_STREAMS;
        node.seen = seen_by_host;
        stream->live.clock.join(node.clock);
        stream->live.ticket = submit(std::move(node));
    }
    graph_ticks += graph->nodes.size();
    return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) {
    delete graph;
    return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec graph) {
    delete graph;
    return CUDA_SUCCESS;
}
