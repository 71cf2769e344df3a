// A libcuda with the few calls that the back end makes. NVIDIA's own header declares them, and
// NVIDIA's own bindings call them. Work is put off until something waits for it, so a wait that is
// missing shows as a wrong result.

#include <cuda.h>
#include <dlfcn.h>

#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <utility>

#include "threads.h"

using Work = std::function<void()>;
struct CUgraph_st { std::vector<Work> work; bool spoilt; };
struct CUgraphExec_st { std::vector<Work> work; };
struct CUevent_st { CUstream stream; size_t place; };
struct CUstream_st { std::deque<Work> queue; size_t done; CUgraph capture; };

constexpr size_t TOTAL_BYTES = size_t(2) << 30;
static std::map<CUdeviceptr, size_t> blocks;
static size_t used;
static CUstream_st legacy;
static std::vector<CUstream> streams = {&legacy};
static CUresult failure;  // as on a GPU, it is for good
static std::recursive_mutex mutex;
static thread_local int contexts, capturing;
extern "C" { long shim_kernels, shim_captures, shim_replays, shim_modules; }

#define REQUIRE(condition, error) \
  if (!(condition)) return CUDA_ERROR_##error
#define ENTER \
  std::lock_guard guard(mutex); \
  REQUIRE(contexts, INVALID_CONTEXT); \
  if (failure) return failure
#define OUTSIDE_CAPTURE \
  ENTER; \
  REQUIRE(!capturing, STREAM_CAPTURE_UNSUPPORTED)
#define GIVE(...) return (__VA_ARGS__), CUDA_SUCCESS

static CUstream real(CUstream stream) { return size_t(stream) <= 2 ? &legacy : stream; }

static CUresult put(CUstream stream, Work work) {
  if (real(stream)->capture) GIVE(stream->capture->work.push_back(work));
  GIVE(real(stream)->queue.push_back(work));
}

static void run_to(CUstream stream, size_t place) {
  while (stream->done < place && !stream->queue.empty() && !failure) {
    Work work = std::move(stream->queue.front());
    stream->queue.pop_front(), stream->done++, work();
  }
}

extern "C" bool shim_is_allocated(CUdeviceptr start, size_t size) {
  std::lock_guard guard(mutex);
  auto block = blocks.upper_bound(start);
  return block != blocks.begin() && (--block, start + size <= block->first + block->second);
}

extern "C" bool shim_may_call(int in_capture) { return contexts && (in_capture || !capturing); }
extern "C" void shim_fail() { failure = CUDA_ERROR_LAUNCH_FAILED; }

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { GIVE(*version = 13000); }
CUresult cuDeviceGet(CUdevice* device, int number) { GIVE(*device = number); }
CUresult cuDeviceGetName(char* name, int size, CUdevice) { GIVE(strncpy(name, "the shim", size)); }
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  if (which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) GIVE(*value = 9);
  REQUIRE(which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, INVALID_VALUE);
  GIVE(*value = 0);
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { GIVE(*context = CUcontext(&used)); }
CUresult cuCtxPushCurrent(CUcontext context) {
  REQUIRE(context == CUcontext(&used), INVALID_CONTEXT);
  GIVE(contexts++);
}
CUresult cuCtxPopCurrent(CUcontext* context) {
  REQUIRE(contexts, INVALID_CONTEXT);
  GIVE(contexts--, *context = CUcontext(&used));
}

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  ENTER;
  GIVE(*free = TOTAL_BYTES - used, *total = TOTAL_BYTES);
}
CUresult cuMemAlloc(CUdeviceptr* address, size_t size) {
  OUTSIDE_CAPTURE;
  REQUIRE(size, INVALID_VALUE);
  REQUIRE(size <= TOTAL_BYTES - used, OUT_OF_MEMORY);
  *address = CUdeviceptr(memset(aligned_alloc(256, size + -size % 256), POISON, size));
  GIVE(used += blocks[*address] = size);
}
CUresult cuMemFree(CUdeviceptr address) {
  OUTSIDE_CAPTURE;
  REQUIRE(blocks.count(address), INVALID_VALUE);
  GIVE(used -= blocks[address], blocks.erase(address), free((void*)address));
}
CUresult cuMemHostAlloc(void** address, size_t size, unsigned) {
  OUTSIDE_CAPTURE;
  GIVE(*address = malloc(size));
}
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t size, CUstream stream) {
  ENTER;
  REQUIRE(shim_is_allocated(to, size), INVALID_VALUE);
  return put(stream, [=] { memcpy((void*)to, from, size); });
}
CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t size, CUstream stream) {
  ENTER;
  REQUIRE(shim_is_allocated(from, size), INVALID_VALUE);
  return put(stream, [=] { memcpy(to, (void*)from, size); });
}
CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  REQUIRE(shim_is_allocated(from, size), INVALID_VALUE);
  return cuMemcpyHtoDAsync(to, (void*)from, size, stream);
}

CUresult cuStreamCreate(CUstream* stream, unsigned) {
  ENTER;
  GIVE(streams.push_back(*stream = new CUstream_st()));
}
CUresult cuStreamSynchronize(CUstream stream) {
  ENTER;
  if (real(stream)->capture) stream->capture->spoilt = true;
  REQUIRE(!real(stream)->capture, STREAM_CAPTURE_UNSUPPORTED);
  return run_to(real(stream), -1), failure;
}
CUresult cuCtxSynchronize() {
  OUTSIDE_CAPTURE;
  for (CUstream stream : streams) run_to(stream, -1);
  return failure;
}
CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* data) {
  ENTER;
  return put(stream, [=] { function(data); });
}

CUresult cuEventCreate(CUevent* event, unsigned) {
  ENTER;
  GIVE(*event = new CUevent_st());
}
CUresult cuEventRecord(CUevent event, CUstream stream) {
  ENTER;
  GIVE(*event = {real(stream), real(stream)->done + real(stream)->queue.size()});
}
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  ENTER;
  return put(stream, [then = *event] { run_to(then.stream, then.place); });
}

// The image is the path of a shared library that was made from the kernel's source.
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  OUTSIDE_CAPTURE;
  REQUIRE(*module = CUmodule(dlopen((const char*)image, RTLD_NOW)), INVALID_IMAGE);
  GIVE(shim_modules++);
}
CUresult cuModuleUnload(CUmodule module) {
  OUTSIDE_CAPTURE;
  GIVE(shim_modules--, dlclose(module));
}
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  ENTER;
  REQUIRE(dlsym(module, name), NOT_FOUND);
  GIVE(*function = CUfunction(dlsym(module, "exports")));
}
CUresult cuLaunchKernel(CUfunction function, unsigned groups, unsigned gy, unsigned gz,
                        unsigned threads, unsigned ty, unsigned tz, unsigned shared,
                        CUstream stream, void** parameters, void** extra) {
  ENTER;
  REQUIRE(int(groups) > 0 && threads && threads <= MOST_THREADS, INVALID_VALUE);
  REQUIRE(gy * gz * ty * tz == 1 && !shared && !extra, NOT_SUPPORTED);
  auto kernel = (const Exports*)function;
  std::vector<char> arguments((char*)*parameters, (char*)*parameters + kernel->bytes);
  shim_kernels++;
  return put(stream, [=]() mutable {
    if (!run_grid(kernel, arguments.data(), groups, threads)) failure = CUDA_ERROR_LAUNCH_FAILED;
  });
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) {
  OUTSIDE_CAPTURE;
  REQUIRE(real(stream) != &legacy, STREAM_CAPTURE_UNSUPPORTED);
  GIVE(capturing++, stream->capture = new CUgraph_st());
}
CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  ENTER;
  REQUIRE(capturing && stream->capture, ILLEGAL_STATE);
  capturing--, *graph = std::exchange(stream->capture, nullptr);
  REQUIRE(!(*graph)->spoilt, STREAM_CAPTURE_INVALIDATED);
  return CUDA_SUCCESS;
}
CUresult cuGraphInstantiateWithFlags(CUgraphExec* ready, CUgraph graph, unsigned long long) {
  ENTER;
  GIVE(shim_captures++, *ready = new CUgraphExec_st{graph->work});
}
CUresult cuGraphLaunch(CUgraphExec ready, CUstream stream) {
  ENTER;
  for (Work& work : ready->work) put(stream, work);
  GIVE(shim_replays++);
}
CUresult cuGraphDestroy(CUgraph graph) { GIVE(delete graph); }
CUresult cuGraphExecDestroy(CUgraphExec ready) { GIVE(delete ready); }

// The header renames some calls, to the version of them that is current.
CUresult cuGetProcAddress(const char* name, void** function, int, cuuint64_t,
                          CUdriverProcAddressQueryResult*) {
  static Dl_info self;
  static void* library = (dladdr(&used, &self), dlopen(self.dli_fname, RTLD_NOW));
  *function = dlsym(library, (name + std::string("_v2")).c_str());
  GIVE(*function = *function ? *function : dlsym(library, name));
}
