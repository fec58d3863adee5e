// The driver and NVML, as far as torch, its expandable segments and Triton use them.
//
// This file and its headers build one library, which also stands in for the runtime and cuBLAS.
#include "blas.h"
#include "controls.h"
#include "runtime.h"

extern "C" {

#undef cuMemGetAddressRange
CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = CUcontext(uintptr_t(current + 1));
  return CUDA_SUCCESS;
}
CUresult cuCtxGetDevice(CUdevice* device) {
  *device = current;
  return CUDA_SUCCESS;
}
CUresult cuDeviceGet(CUdevice* device, int index) {
  *device = index;
  return CUDA_SUCCESS;
}
CUresult cuDeviceGetCount(int* count) {
  *count = machine().cards.size();
  return CUDA_SUCCESS;
}
CUresult cuDriverGetVersion(int* version) {
  *version = 13000;
  return CUDA_SUCCESS;
}
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  *value = attribute(which);
  return CUDA_SUCCESS;
}
CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* active) {
  *flags = 0, *active = 1;
  return CUDA_SUCCESS;
}
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  *context = CUcontext(uintptr_t(device + 1));
  return CUDA_SUCCESS;
}
CUresult cuGetErrorString(CUresult, const char** text) {
  *text = "not supported by nullcuda";
  return CUDA_SUCCESS;
}
CUresult cuModuleLoadData(CUmodule* module, const void*) {
  *module = CUmodule(1);
  return CUDA_SUCCESS;
}
CUresult cuModuleLoad(CUmodule* module, const char*) {
  *module = CUmodule(1);
  return CUDA_SUCCESS;
}
CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char*) {
  *function = CUfunction(1);
  return CUDA_SUCCESS;
}
CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction) {
  *value = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : which == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0;
  return CUDA_SUCCESS;
}
CUresult cuLaunchKernel(CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                        CUstream stream, void**, void**) {
  return CUresult(launch(stream));
}
CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction, void**, void**) {
  return CUresult(launch(config->hStream));
}
CUresult cuPointerGetAttribute(void* value, CUpointer_attribute which, CUdeviceptr address) {
  if (owner((void*)address) == PAGEABLE || which != CU_POINTER_ATTRIBUTE_DEVICE_POINTER)
    return CUDA_ERROR_INVALID_VALUE;
  *(CUdeviceptr*)value = address;
  return CUDA_SUCCESS;
}
CUresult cuMemGetAllocationGranularity(size_t* size, const CUmemAllocationProp*, CUmemAllocationGranularity_flags) {
  *size = 2 << 20;
  return CUDA_SUCCESS;
}
CUresult cuMemAddressReserve(CUdeviceptr* address, size_t size, size_t, CUdeviceptr, unsigned long long) {
  *address = CUdeviceptr(reserve(size, current));
  return CUDA_SUCCESS;
}
CUresult cuMemAddressFree(CUdeviceptr address, size_t) {
  release((void*)address);
  return CUDA_SUCCESS;
}
CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size, const CUmemAllocationProp* where,
                     unsigned long long) {
  {
    LOCKED;
    Card& card = m.cards[where->location.id];
    if (card.used + size > card.total) return CUDA_ERROR_OUT_OF_MEMORY;
    card.used += size;
  }
  *handle = uintptr_t(new Block{size, where->location.id});
  wait_until(now() + 1e-4);
  return CUDA_SUCCESS;
}
CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  wait_until(now() + 1e-4);
  LOCKED;
  m.cards[((Block*)handle)->device].used -= ((Block*)handle)->size, m.frees++;
  delete (Block*)handle;
  return CUDA_SUCCESS;
}

// NVML, which counts the cards before CUDA starts.
int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = numbers(cards_setting()).size();
  return 0;
}
int nvmlDeviceGetComputeRunningProcesses(void*, unsigned* count) {
  *count = 0;
  return 0;
}
int nvmlDeviceGetGpuFabricInfoV() { return 3; }

}  // extern "C"
