// Planted bugs, to show that the stand-ins' checks fire. Usage: misuse BUG
// With "none" for a bug it is a correct program, which prints what it has computed.

#include <cublas_v2.h>
#include <cuda.h>
#include <nccl.h>
#include <nvrtc.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <string>
#include <vector>

constexpr unsigned COUNT = 16;
constexpr size_t BYTES = COUNT * sizeof(float);
constexpr char SOURCE[] = R"(
extern "C" __global__ void reverse(float *values) {
    __shared__ float copy[32];
    copy[threadIdx.x] = values[threadIdx.x];
    __syncthreads();
    values[threadIdx.x] = copy[blockDim.x - 1 - threadIdx.x];
})";

static std::string bug;

static CUfunction compile() {
    nvrtcProgram program;
    const char *option = "--gpu-architecture=sm_90";
    size_t size;
    nvrtcCreateProgram(&program, SOURCE, "misuse.cu", 0, nullptr, nullptr);
    nvrtcCompileProgram(program, 1, &option);
    nvrtcGetCUBINSize(program, &size);
    std::string cubin(size, 0);
    nvrtcGetCUBIN(program, cubin.data());
    CUmodule module;
    CUfunction function;
    cuModuleLoadData(&module, cubin.data());
    cuModuleGetFunction(&function, module, "reverse");
    return function;
}

static void launch(CUfunction function, CUstream stream, CUdeviceptr values) {
    CUdeviceptr arguments[] = {values + (bug == "misaligned"), 0};
    size_t size = bug == "extra-argument" ? sizeof arguments : sizeof values;
    void *extra[] = {CU_LAUNCH_PARAM_BUFFER_POINTER, arguments, CU_LAUNCH_PARAM_BUFFER_SIZE, &size, CU_LAUNCH_PARAM_END};
    cuLaunchKernel(function, 1, 1, 1, COUNT + (bug == "kernel-overrun"), 1, 1, 0, stream, nullptr, extra);
}

// Reverses the values three times, on two streams.
static CUgraphExec capture(CUfunction reverse, CUstream first, CUstream second, CUdeviceptr values) {
    CUevent event;
    CUgraph graph;
    CUgraphExec executable;
    CUdeviceptr more;
    cuEventCreate(&event, CU_EVENT_DISABLE_TIMING);
    cuStreamBeginCapture(first, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
    if (bug == "allocation-in-capture") cuMemAlloc(&more, BYTES);
    if (bug == "wait-in-capture") cuStreamSynchronize(first);
    launch(reverse, first, values);
    cuEventRecord(event, first);
    cuStreamWaitEvent(second, event, 0);
    launch(reverse, second, values);
    if (bug == "race-in-graph") launch(reverse, first, values);
    cuEventRecord(event, second);
    if (bug != "unjoined-capture") cuStreamWaitEvent(first, event, 0);
    launch(reverse, first, values);
    cuStreamEndCapture(first, &graph);
    if (bug == "captured-event") cuEventQuery(event);
    cuGraphInstantiate(&executable, graph, 0);
    return executable;
}

static void square(CUstream stream, CUdeviceptr from, CUdeviceptr to) {
    cublasHandle_t blas;
    float one = 1, zero = 0;
    void *matrix = reinterpret_cast<void *>(from);
    cublasCreate(&blas);
    cublasSetStream(blas, stream);
    cublasGemmEx(blas, CUBLAS_OP_N, CUBLAS_OP_N, 4, 4, 4, &one, matrix, CUDA_R_32F, 4 + (bug == "product-overrun"), matrix, CUDA_R_32F,
                 4, &zero, reinterpret_cast<void *>(to), CUDA_R_32F, 4, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
}

static void reduce(ncclUniqueId id, int rank, CUstream stream, CUdeviceptr values) {
    ncclComm_t communicator;
    void *at = reinterpret_cast<void *>(values);
    ncclCommInitRank(&communicator, 2, id, rank);
    if (bug == "other-order" && rank == 1) ncclBroadcast(at, at, COUNT, ncclFloat32, 0, communicator, stream);
    ncclAllReduce(at, at, COUNT - (bug == "other-size" && rank == 1), ncclFloat32, ncclSum, communicator, stream);
}

static int work(ncclUniqueId id, int rank) {
    CUcontext context;
    CUstream first, second;
    CUevent event;
    CUdeviceptr values, product;
    float *pinned;
    cuInit(0);
    cuDevicePrimaryCtxRetain(&context, rank);
    if (bug != "no-context") cuCtxSetCurrent(context);
    CUfunction reverse = compile();
    cuStreamCreate(&first, CU_STREAM_NON_BLOCKING);
    cuStreamCreate(&second, CU_STREAM_NON_BLOCKING);
    cuEventCreate(&event, CU_EVENT_DISABLE_TIMING);
    cuMemAlloc(&values, BYTES);
    cuMemAlloc(&product, BYTES);
    cuMemHostAlloc(reinterpret_cast<void **>(&pinned), BYTES, 0);
    CUgraphExec graph = capture(reverse, first, second, bug == "host-pointer" ? CUdeviceptr(pinned) : values);
    for (unsigned at = 0; at < COUNT; ++at) pinned[at] = at;

    if (bug == "host-reads-device") printf("%g\n", *reinterpret_cast<volatile float *>(values));
    if (bug == "use-after-free") cuMemFree(values);
    if (bug != "unwritten") cuMemcpyHtoDAsync(values, pinned, BYTES, first);
    if (bug == "early-reuse") pinned[0] = 1;
    cuGraphLaunch(graph, first);
    cuEventRecord(event, first);
    if (bug != "missing-event") cuStreamWaitEvent(second, event, 0);
    square(second, values, product);
    reduce(id, rank, second, product);
    std::vector<float> result(COUNT);
    cuMemcpyDtoHAsync(result.data(), product, BYTES, second);
    cuStreamSynchronize(second);
    if (rank == 0) printf("%g\n", result[0]);
    return 0;
}

int main(int, char **arguments) {
    bug = arguments[1];
    int ends[2];
    ncclUniqueId id;
    if (pipe(ends)) return 1;
    if (fork() == 0) {
        // Rank 0 is the one that is watched. This one must not outlast it.
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        return read(ends[0], &id, sizeof id) != sizeof id || work(id, 1);
    }
    ncclGetUniqueId(&id);
    return write(ends[1], &id, sizeof id) != sizeof id || work(id, 0);
}
