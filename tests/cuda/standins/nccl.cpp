// NCCL over TCP, with rank 0 at the hub. As on a GPU, a collective whose peer is gone never ends by
// itself: it holds up its stream until the communicator is aborted.

#include <nccl.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <memory>
#include <thread>
#include <utility>

#include "standin.hpp"

using namespace standin;

struct Member {
    int rank, ranks;
    char host[64], task[16], device[48];
    bool uses_p2p;
};

struct Collective {
    bool is_sum;
    size_t count;
    cudaDataType type;

    bool operator==(const Collective &) const = default;
};

struct ncclComm {
    int rank;
    // Rank 0's to each of the others in turn, or another rank's to rank 0.
    std::vector<int> sockets;
    std::atomic<bool> is_aborted, is_broken;
    // Every queued or captured collective holds a copy.
    std::shared_ptr<int> users = std::make_shared<int>();
    bool is_connected = false;
    // What a non-blocking call has left to do, and how often it must be asked about first.
    std::function<ncclResult_t()> unfinished = nullptr;
    int questions_left = 0;

    // False if the communicator was aborted first.
    bool transfer(int socket, void *data, size_t bytes, short direction) {
        for (auto *at = static_cast<char *>(data); bytes > 0 && !is_aborted;) {
            pollfd wanted{is_broken ? -1 : socket, direction, 0};
            if (poll(&wanted, 1, 10) < 1) continue;
            ssize_t moved = direction == POLLIN ? recv(socket, at, bytes, 0) : send(socket, at, bytes, MSG_NOSIGNAL | MSG_DONTWAIT);
            if (moved > 0) at += moved, bytes -= moved;
            else is_broken = true;
        }
        return !is_aborted;
    }

    void exchange(Collective own, std::vector<float> &values) {
        size_t bytes = own.count * sizeof(float);
        if (rank > 0) {
            transfer(sockets[0], &own, sizeof own, POLLOUT);
            transfer(sockets[0], values.data(), own.is_sum ? bytes : 0, POLLOUT);
            transfer(sockets[0], values.data(), bytes, POLLIN);
            return;
        }
        std::vector<float> theirs(own.is_sum ? own.count : 0);
        for (int socket : sockets) {
            Collective other;
            if (!transfer(socket, &other, sizeof other, POLLIN)) return;
            require(other == own, "ranks differ in the order or the size of their collectives");
            transfer(socket, theirs.data(), theirs.size() * sizeof(float), POLLIN);
            for (size_t at = 0; at < theirs.size(); ++at) values[at] += theirs[at];
        }
        for (int socket : sockets) transfer(socket, values.data(), bytes, POLLOUT);
    }
};

static int listener = -1;
static const char *last_error = "";

static std::string variable(const char *name) { return getenv(name) ? getenv(name) : ""; }

static std::string host_name() {
    char name[64] = "";
    gethostname(name, sizeof name - 1);
    return name;
}

static int without_delay(int socket) {
    int on = 1;
    require(setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) == 0, "NCCL cannot connect");
    return socket;
}

// Blocks the caller, as the real one does.
static void connect_peers(ncclComm_t communicator, const std::string &call) {
    if (std::exchange(communicator->is_connected, true)) return;
    trace("NCCL connects in " + call);
    while (is_planted("unreachable-peer")) pause();
}

static ncclResult_t finish_now_or_later(ncclComm_t communicator, std::function<ncclResult_t()> rest) {
    require(!communicator->unfinished, "a communicator was used while its last call was in progress");
    if (variable("NCCL_COMM_BLOCKING") != "0") return rest();
    communicator->unfinished = rest, communicator->questions_left = 3;
    return ncclInProgress;
}

// Tasks that call their GPUs the same are taken to be confined to different ones.
static ncclResult_t check_pair(const Member &a, const Member &b) {
    require(a.ranks == b.ranks && a.rank != b.rank, "ranks disagree on who is in the communicator");
    if (strcmp(a.host, b.host) || strcmp(a.device, b.device)) return ncclSuccess;
    if (!strcmp(a.task, b.task)) return ncclInvalidUsage;
    return a.uses_p2p ? ncclUnhandledCudaError : ncclSuccess;
}

ncclResult_t ncclGetVersion(int *version) {
    *version = setting("NCCL", NCCL_VERSION_CODE);
    return ncclSuccess;
}

const char *ncclGetErrorString(ncclResult_t result) {
    return result == ncclRemoteError ? "remote process exited or there was a network error" : "invalid usage or a CUDA error";
}

const char *ncclGetLastError(ncclComm_t) { return last_error; }

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
    if (is_planted("no-network")) return ncclSystemError;
    addrinfo wanted{}, *found;
    wanted.ai_family = AF_INET;
    std::string host = variable("NCCL_SOCKET_IFNAME") == "lo" ? "127.0.0.1" : host_name();
    require(getaddrinfo(host.c_str(), "0", &wanted, &found) == 0, "NCCL cannot find this host's address");
    socklen_t length = sizeof(sockaddr_in);
    listener = socket(AF_INET, SOCK_STREAM, 0);
    require(!bind(listener, found->ai_addr, length) && !listen(listener, 64), "NCCL cannot listen");
    *id = {};
    getsockname(listener, reinterpret_cast<sockaddr *>(id->internal), &length);
    return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t *communicator, int ranks, ncclUniqueId id, int rank) {
    forbid_in_capture("ncclCommInitRank");
    trace("NCCL_NVLS_ENABLE=" + variable("NCCL_NVLS_ENABLE") + ".");
    if (is_planted("crash-in-nccl")) abort();
    if (rank < 0 || rank >= ranks) return ncclInvalidArgument;
    require((rank == 0) == (listener >= 0), "an id that another rank than 0 has made is not covered");
    Member self{rank, ranks, {}, {}, {}, variable("NCCL_P2P_DISABLE") != "1"};
    (getenv("NCCL_HOSTID") ? variable("NCCL_HOSTID") : host_name()).copy(self.host, sizeof self.host - 1);
    variable("SLURM_TASK_PID").copy(self.task, sizeof self.task - 1);
    device_name().copy(self.device, sizeof self.device - 1);
    auto *made = *communicator = new ncclComm{rank, std::vector<int>(rank ? 1 : ranks - 1), {}, {}};
    ncclResult_t verdict = ncclSuccess;
    if (rank > 0) {
        int hub = made->sockets[0] = without_delay(socket(AF_INET, SOCK_STREAM, 0));
        if (connect(hub, reinterpret_cast<sockaddr *>(id.internal), sizeof(sockaddr_in))) return ncclSystemError;
        made->transfer(hub, &self, sizeof self, POLLOUT);
        made->transfer(hub, &verdict, sizeof verdict, POLLIN);
    } else {
        for (std::vector members{self}; int(members.size()) < ranks;) {
            int peer = without_delay(accept(listener, nullptr, nullptr));
            Member member;
            made->transfer(peer, &member, sizeof member, POLLIN);
            for (const Member &other : members) verdict = std::max(verdict, check_pair(member, other));
            members.push_back(member);
            made->sockets.at(member.rank - 1) = peer;
        }
        for (int peer : made->sockets) made->transfer(peer, &verdict, sizeof verdict, POLLOUT);
    }
    if (verdict) last_error = verdict == ncclInvalidUsage ? "Duplicate GPU detected" : "invalid device ordinal";
    if (!verdict && variable("NCCL_RUNTIME_CONNECT") == "0") connect_peers(made, "ncclCommInitRank");
    return finish_now_or_later(made, [=] { return verdict; });
}

// Between GPUs of one node, nothing notices a peer's death.
ncclResult_t ncclCommGetAsyncError(ncclComm_t communicator, ncclResult_t *error) {
    require(!communicator->is_aborted, "a communicator was used after it was aborted");
    *error = communicator->is_broken && !is_planted("silent-peer") ? ncclRemoteError : ncclSuccess;
    if (communicator->unfinished) {
        *error = communicator->questions_left-- ? ncclInProgress : std::exchange(communicator->unfinished, nullptr)();
    }
    return ncclSuccess;
}

// Like the real one, it waits for the graphs that hold its collectives to be destroyed.
ncclResult_t ncclCommAbort(ncclComm_t communicator) {
    communicator->is_aborted = true;
    while (communicator->users.use_count() > 1) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    for (int socket : communicator->sockets) close(socket);
    trace("the communicator is aborted");
    return ncclSuccess;
}

static ncclResult_t queue(const char *name, Collective own, const void *from, void *to, ncclComm_t communicator, CUstream stream) {
    require(!communicator->is_aborted, "a communicator was used after it was aborted");
    connect_peers(communicator, name);
    auto work = [=, user = communicator->users] {
        std::vector<float> values(own.count);
        size_t bytes = own.count * size_of(own.type);
        if (own.is_sum || communicator->rank == 0) {
            const void *view = touch(from, bytes, READ);
            for (size_t at = 0; at < own.count; ++at) values[at] = load(view, at, own.type);
        }
        count_launch("NCCL", 2 * bytes);
        communicator->exchange(own, values);
        if (is_planted("wrong-sum") && own.count > 100) values[100] += 1;
        void *view = touch(to, bytes, WRITE);
        for (size_t at = 0; at < own.count; ++at) store(view, at, own.type, values[at]);
    };
    return finish_now_or_later(communicator, [=] { return enqueue(stream, name, work), ncclSuccess; });
}

ncclResult_t ncclAllReduce(const void *from, void *to, size_t count, ncclDataType_t type, ncclRedOp_t operation,
                           ncclComm_t communicator, cudaStream_t stream) {
    require((type == ncclFloat32 || type == ncclBfloat16) && operation == ncclSum, "this form of ncclAllReduce is not covered");
    return queue("ncclAllReduce", {true, count, type == ncclFloat32 ? CUDA_R_32F : CUDA_R_16BF}, from, to, communicator, stream);
}

ncclResult_t ncclBroadcast(const void *from, void *to, size_t count, ncclDataType_t type, int root, ncclComm_t communicator,
                           cudaStream_t stream) {
    require(type == ncclFloat32 && root == 0, "this form of ncclBroadcast is not covered");
    return queue("ncclBroadcast", {false, count, CUDA_R_32F}, from, to, communicator, stream);
}
