// The CUDA runtime: devices, memory, streams, events and launches.
#pragma once

#include "memory.h"

int attribute(int which) {
  switch (which) {
    case cudaDevAttrComputeCapabilityMajor:
      return 8;
    case cudaDevAttrComputeCapabilityMinor:
      return 9;
    case cudaDevAttrMultiProcessorCount:
      return 128;
    case cudaDevAttrWarpSize:
      return 32;
    case cudaDevAttrMaxThreadsPerBlock:
      return 1024;
    case cudaDevAttrMaxThreadsPerMultiProcessor:
      return 1536;
    case cudaDevAttrMaxGridDimX:
      return 0x7fffffff;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ:
      return 65535;
    case cudaDevAttrMaxSharedMemoryPerBlock:
      return 49152;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
      return 101376;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
      return 102400;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor:
      return 65536;
    case cudaDevAttrClockRate:
      return 2500000;
    case cudaDevAttrMemoryClockRate:
      return 10500000;
    case cudaDevAttrGlobalMemoryBusWidth:
      return 384;
    case cudaDevAttrUnifiedAddressing:
      return 1;
    default:
      return 0;
  }
}
int unsupported() { return CUDA_ERROR_NOT_SUPPORTED; }

extern "C" {

// Devices.
cudaError_t cudaGetDeviceCount(int* count) {
  return (*count = machine().cards.size()) ? cudaSuccess : fail(cudaErrorNoDevice);
}
cudaError_t cudaGetDevice(int* device) {
  *device = current;
  return cudaSuccess;
}
cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= int(machine().cards.size())) return fail(cudaErrorInvalidDevice);
  current = device;
  return cudaSuccess;
}
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* p, int device) {
  *p = {};
  strcpy(p->name, "nullcuda");
  p->totalGlobalMem = machine().cards.at(device).total, p->major = 8, p->minor = 9, p->multiProcessorCount = 128;
  p->warpSize = 32, p->maxThreadsPerBlock = p->maxThreadsDim[0] = p->maxThreadsDim[1] = 1024, p->maxThreadsDim[2] = 64;
  p->maxGridSize[0] = 0x7fffffff, p->maxGridSize[1] = p->maxGridSize[2] = 65535, p->maxThreadsPerMultiProcessor = 1536;
  p->sharedMemPerBlock = 49152, p->sharedMemPerBlockOptin = 101376, p->sharedMemPerMultiprocessor = 102400;
  p->regsPerBlock = p->regsPerMultiprocessor = 65536, p->l2CacheSize = 72 << 20, p->maxBlocksPerMultiProcessor = 24;
  p->unifiedAddressing = 1, p->pciBusID = p->uuid.bytes[0] = device + 1, p->memoryBusWidth = 384;
  return cudaSuccess;
}
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  *value = attribute(which);
  return cudaSuccess;
}
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) {
  *can = 0;
  return cudaSuccess;
}
cudaError_t cudaDeviceGetPCIBusId(char* id, int size, int device) {
  snprintf(id, size, "0000:%02x:00.0", device + 1);
  return cudaSuccess;
}
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0, *greatest = -5;
  return cudaSuccess;
}
cudaError_t cudaDriverGetVersion(int* version) {
  *version = 13000;
  return cudaSuccess;
}
cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = 13000;
  return cudaSuccess;
}
cudaError_t cudaDeviceSynchronize() {
  wait_until(device_end(current));
  return cudaSuccess;
}
cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }

// Memory.
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  LOCKED;
  *total = m.cards[current].total, *free = *total - m.cards[current].used;
  return cudaSuccess;
}
cudaError_t cudaMalloc(void** address, size_t size) {
  {
    LOCKED;
    if (m.cards[current].used + size > m.cards[current].total) return fail(cudaErrorMemoryAllocation);
    m.cards[current].used += size;
  }
  *address = reserve(size, current);
  wait_until(now() + 1e-4);
  return cudaSuccess;
}
cudaError_t cudaFree(void* address) {
  if (!address) return cudaSuccess;
  wait_until(std::max(device_end(owner(address)), now()) + 1e-4);
  Block block = release(address);
  LOCKED;
  m.cards[block.device].used -= block.size, m.frees++;
  return cudaSuccess;
}
cudaError_t cudaHostAlloc(void** address, size_t size, unsigned) {
  *address = reserve(size, -1);
  wait_until(now() + size / GiB * PIN_S);
  LOCKED;
  m.pinned += size;
  return cudaSuccess;
}
cudaError_t cudaFreeHost(void* address) {
  size_t size = release(address).size;
  LOCKED;
  m.pinned -= size;
  return cudaSuccess;
}
cudaError_t cudaHostRegister(void* address, size_t size, unsigned) {
  wait_until(now() + size / GiB * PIN_S);
  LOCKED;
  m.blocks[(char*)address] = {size, -1};
  return cudaSuccess;
}
cudaError_t cudaHostUnregister(void* address) {
  LOCKED;
  m.blocks.erase((char*)address);
  return cudaSuccess;
}
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* found, const void* address) {
  int device = owner(address);
  *found = {};
  found->type = device >= 0 ? cudaMemoryTypeDevice : device == -1 ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered;
  found->device = std::max(device, 0), found->devicePointer = device == PAGEABLE ? nullptr : (void*)address;
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind kind, cudaStream_t handle) {
  if (!size) return cudaSuccess;
  if (!to || !from) return fail(cudaErrorInvalidValue);
  Machine& m = machine();
  Stream* stream = stream_of(handle);
  int source = owner(from), target = owner(to);
  pause_clock(true);
  if (!muted || target < 0) size <= m.values && !muted ? void(memmove(to, from, size)) : clear((char*)to, size);
  pause_clock(false);
  bool blocks = source == PAGEABLE || target == PAGEABLE;
  double seconds = 2e-6 + size / m.link * (blocks ? 2 : 1), end;  // a copy between cards also runs at half speed
  if (source == target)
    end = submit(stream, m.cards[stream->device].compute, 2e-6 + 2 * size / m.bandwidth);
  else if (source >= 0 && target >= 0)
    end = submit(stream, m.cards[source].down, 2 * seconds, &m.cards[target].up);
  else if (source >= 0)
    end = submit(stream, m.cards[source].down, seconds);
  else
    end = submit(stream, m.cards[target >= 0 ? target : stream->device].up, seconds);
  if (source != target && source >= 0) m.cards[source].downloaded += size;
  if (source != target && target >= 0) m.cards[target].uploaded += size;
  if (blocks && (target == PAGEABLE || size > 64 << 10)) wait_until(end);
  return cudaSuccess;
}
cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  cudaError_t error = cudaMemcpyAsync(to, from, size, kind, nullptr);
  wait_until(stream_of(nullptr)->end);
  return error;
}
cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t size, cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, stream);
}
cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t stream) {
  if (!muted) size <= machine().values ? void(memset(to, value, size)) : clear((char*)to, size);
  return launch(stream);
}
cudaError_t cudaMemset(void* to, int value, size_t size) { return cudaMemsetAsync(to, value, size, nullptr); }

// Streams and events.
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  LOCKED;
  *stream = (cudaStream_t)m.cards[current].streams.emplace_back(new Stream{current});
  return cudaSuccess;
}
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  return cudaStreamCreateWithPriority(stream, 0, 0);
}
cudaError_t cudaStreamCreate(cudaStream_t* stream) { return cudaStreamCreateWithPriority(stream, 0, 0); }
cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) {
  *priority = 0;
  return cudaSuccess;
}
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  wait_until(stream_of(stream)->end);
  return cudaSuccess;
}
cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return stream_of(stream)->end <= now() ? cudaSuccess : cudaErrorNotReady;
}
cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned) {
  LOCKED;
  stream_of(handle)->end = std::max(stream_of(handle)->end, ((Event*)event)->time);
  return cudaSuccess;
}
cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return cudaStreamIsCapturing(stream, status);
}
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  *event = (cudaEvent_t) new Event;
  return cudaSuccess;
}
cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }
cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete (Event*)event;
  return cudaSuccess;
}
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  ((Event*)event)->time = std::max(stream_of(stream)->end, now());
  return cudaSuccess;
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}
cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  wait_until(((Event*)event)->time);
  return cudaSuccess;
}
cudaError_t cudaEventQuery(cudaEvent_t event) {
  return ((Event*)event)->time <= now() ? cudaSuccess : cudaErrorNotReady;
}
cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t first, cudaEvent_t second) {
  *ms = 1e3 * (((Event*)second)->time - ((Event*)first)->time);
  return cudaEventQuery(second);
}

// Kernels.
unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void* stream) {
  configuration = {grid, block, shared, stream};
  return 0;
}
cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, void** stream) {
  *grid = configuration.grid, *block = configuration.block, *shared = configuration.shared,
  *stream = configuration.stream;
  return cudaSuccess;
}
void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}
cudaError_t __cudaGetKernel(void** kernel, void* function) {
  *kernel = function;
  return cudaSuccess;
}
cudaError_t __cudaLaunchKernel(void*, dim3, dim3, void**, size_t, cudaStream_t stream) { return launch(stream); }
cudaError_t cudaLaunchKernel(void*, dim3, dim3, void**, size_t, cudaStream_t stream) { return launch(stream); }
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, void*, void**) { return launch(config->stream); }
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* found, void*) {
  *found = {};
  found->ptxVersion = found->binaryVersion = 86, found->maxThreadsPerBlock = 1024, found->numRegs = 32;
  return cudaSuccess;
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks) {
  *blocks = 2;
  return cudaSuccess;
}
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (!*function) *function = (void*)unsupported;
  if (status) *status = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

}  // extern "C"
