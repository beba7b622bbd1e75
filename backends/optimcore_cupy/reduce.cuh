// Combine one value from each thread of the warp. Its first thread gets the result.
__device__ inline double reduce_warp(int reduction, double value) {
  for (int distance = 16; distance; distance /= 2)
    value = combine(reduction, value, __shfl_down_sync(~0u, value, distance));
  return value;
}

// Give each thread of the warp the largest of their values. All 32 must call it.
__device__ inline int reduce_max_for_all(int value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(~0u, value);
#else
  for (int distance = 16; distance; distance /= 2)
    value = larger(value, __shfl_xor_sync(~0u, value, distance));
  return value;
#endif
}

// Combine one value from each thread of the block into *result. No atomics: the order is fixed.
__device__ inline void reduce_block(int reduction, double value, double* result) {
  __shared__ double warps[THREADS / 32];
  value = reduce_warp(reduction, value);
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
  __syncthreads();
  if (threadIdx.x == 0) {
    for (int warp = 1; warp < THREADS / 32; warp++) value = combine(reduction, value, warps[warp]);
    *result = value;
  }
  __syncthreads();
}
