// cuBLAS. A product takes the time of its arithmetic or of its memory traffic, whichever is longer.
#pragma once

#include "machine.h"

extern "C" {

int cublasCreate_v2(Blas** handle) {
  *handle = new Blas;
  return 0;
}
int cublasSetStream_v2(Blas* handle, cudaStream_t stream) {
  handle->stream = stream;
  return 0;
}
int cublasGetMathMode(Blas* handle, int* mode) {
  *mode = handle->math;
  return 0;
}
int cublasGetPointerMode_v2(Blas* handle, int* mode) {
  *mode = handle->pointers;
  return 0;
}
int cublasGemmEx(Blas* h, int, int, int m, int n, int k, void*, void*, int type) {
  return product(h->stream, type, m, n, k, 1);
}
int cublasSgemmEx(Blas* h, int, int, int m, int n, int k, void*, void*, int type) {
  return product(h->stream, type, m, n, k, 1);
}
int cublasSgemm_v2(Blas* h, int, int, int m, int n, int k) { return product(h->stream, 0, m, n, k, 1); }
int cublasDgemm_v2(Blas* h, int, int, int m, int n, int k) { return product(h->stream, 1, m, n, k, 1); }
int cublasSgemv_v2(Blas* h, int, int m, int n) { return product(h->stream, 0, m, 1, n, 1); }
int cublasDgemv_v2(Blas* h, int, int m, int n) { return product(h->stream, 1, m, 1, n, 1); }
int cublasGemmStridedBatchedEx(Blas* h, int, int, int m, int n, int k, void*, void*, int type, int, long long, void*,
                               int, int, long long, void*, void*, int, int, long long, int batches) {
  return product(h->stream, type, m, n, k, batches);
}
int cublasSgemmStridedBatched(Blas* h, int, int, int m, int n, int k, void*, void*, int, long long, void*, int,
                              long long, void*, void*, int, long long, int batches) {
  return product(h->stream, 0, m, n, k, batches);
}
int cublasDgemmStridedBatched(Blas* h, int, int, int m, int n, int k, void*, void*, int, long long, void*, int,
                              long long, void*, void*, int, long long, int batches) {
  return product(h->stream, 1, m, n, k, batches);
}
int cublasLtCreate(void** handle) {
  *handle = &machine();
  return 0;
}
int cublasLtMatmulDescCreate(void** handle) {
  *handle = &machine();
  return 0;
}
int cublasLtMatmulPreferenceCreate(void** handle) {
  *handle = &machine();
  return 0;
}
int cublasLtMatrixLayoutCreate(Layout** layout, int type, uint64_t rows, uint64_t columns) {
  *layout = new Layout{type, rows, columns};
  return 0;
}
int cublasLtMatrixLayoutDestroy(Layout* layout) {
  delete layout;
  return 0;
}
int cublasLtMatrixLayoutSetAttribute(Layout* layout, int which, int* value) {
  if (which == 5) layout->batches = *value;
  return 0;
}
int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*, int* found) {
  *found = 1;
  return 0;
}
int cublasLtMatmul(void*, void*, void*, void*, Layout* a, void*, void*, void*, void*, void*, void*, Layout* d, void*,
                   void*, size_t, void* stream) {
  return product(stream, a->type, d->rows, d->columns, double(a->rows) * a->columns / d->rows, d->batches);
}

}  // extern "C"
