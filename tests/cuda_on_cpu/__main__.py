"""Self-check and usage example: python -m tests.cuda_on_cpu"""

import numpy as np

from tests import cuda_on_cpu

cp = cuda_on_cpu.install()

sgd = cp.ElementwiseKernel("T g, float32 lr", "T p", "p = float(p) - lr * float(g)", "sgd")
for dtype in (np.float32, np.float16):
    p, g = cp.asarray(np.ones(67, dtype)), cp.asarray(np.full(67, 2, dtype))
    before = cuda_on_cpu.counter("launches").value
    sgd(g, 0.25, p)
    assert cuda_on_cpu.counter("launches").value == before + 1
    assert (p.get() == 0.5).all()

total = cp.RawKernel(
    """extern "C" __global__ void total(const float* x, float* out) {
      __shared__ float warps[8];
      float s = x[blockIdx.x * 256 + threadIdx.x];
      for (int d = 16; d; d /= 2) s += __shfl_down_sync(~0u, s, d);
      if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = s;
      __syncthreads();
      if (threadIdx.x == 0) { for (int w = 1; w < 8; w++) s += warps[w]; out[blockIdx.x] = s; }
    }""",
    "total",
)
x, out = np.arange(512, dtype=np.float32), cp.empty(2, np.float32)
total((2,), (256,), (cp.asarray(x), out))
assert (out.get() == x.reshape(2, 256).sum(axis=1)).all()

rows = np.array([[3.0, 1, 2], [0, 5, 4]])
for call in (
    lambda xp, x: x[:, ::-1] @ x[1],
    lambda xp, x: xp.matmul(x[0, :2], x),
    lambda xp, x: xp.dot(x[0], x[1]),
    lambda xp, x: xp.argsort(x[0]),
    lambda xp, x: xp.sort(x),
    lambda xp, x: xp.cumsum(x, axis=1),
    lambda xp, x: xp.tensordot(x, x, (0, 0)),
    lambda xp, x: xp.linalg.eigh(x[None, :, :2], "U")[1],
    lambda xp, x: xp.linalg.qr(x.T)[0],
    lambda xp, x: xp.linalg.svd(x, full_matrices=False)[2],
    lambda xp, x: xp.linalg.solve(x[:, :2], x),
):
    x, before = cp.asarray(rows), cuda_on_cpu.counter("launches").value
    result = call(cp, x)
    assert cuda_on_cpu.counter("launches").value == before + 1
    np.testing.assert_array_equal(result.get(), call(np, rows), strict=True)

for call in (lambda xp, x: xp.einsum("ij,kj", x, x), lambda xp, x: xp.linalg.norm(x, 2)):
    np.testing.assert_allclose(call(cp, cp.asarray(rows)).get(), call(np, rows))

values = cp.linalg.svd(cp.asarray(np.stack([rows, rows * np.nan])), compute_uv=False).get()
np.testing.assert_array_equal(values, [np.linalg.svd(rows, compute_uv=False), [np.nan] * 2])
assert np.isnan(cp.linalg.inv(cp.zeros((2, 2))).get()).all()

for source, options in cuda_on_cpu.sources:
    assert ".entry" in cuda_on_cpu.compile_for_gpu(source, options)
print(f"{len(cuda_on_cpu.sources)} kernels ran on the host and compiled for sm_90")
