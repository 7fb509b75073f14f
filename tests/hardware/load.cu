// Real loads for the energy check:  load matmul|copy|burst|idle SECONDS
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cuda_fp16.h>
#include <mma.h>
#include <string>
#include <thread>

using namespace nvcuda::wmma;
using Clock = std::chrono::steady_clock;

constexpr int N = 4096;
constexpr size_t BYTES = size_t{1} << 30;

__global__ void fill(half *values, size_t count) {
    for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x)
        values[i] = __float2half(__sinf(float(i % 9973)));
}

// One warp for each 64 x 64 tile of the product.
__global__ void multiply(const half *a, const half *b, float *c) {
    fragment<matrix_a, 16, 16, 16, half, row_major> left[4];
    fragment<matrix_b, 16, 16, 16, half, col_major> right[4];
    fragment<accumulator, 16, 16, 16, float> sum[4][4];
    const int row = blockIdx.y * 64, column = blockIdx.x * 64;
    for (auto &line : sum)
        for (auto &tile : line) fill_fragment(tile, 0.0f);
    for (int k = 0; k < N; k += 16) {
        for (int i = 0; i < 4; i++) {
            load_matrix_sync(left[i], a + (row + 16 * i) * N + k, N);
            load_matrix_sync(right[i], b + (column + 16 * i) * N + k, N);
        }
        for (int i = 0; i < 4; i++)
            for (int j = 0; j < 4; j++) mma_sync(sum[i][j], left[i], right[j], sum[i][j]);
    }
    for (int i = 0; i < 4; i++)
        for (int j = 0; j < 4; j++)
            store_matrix_sync(c + (row + 16 * i) * N + column + 16 * j, sum[i][j], N, mem_row_major);
}

int main(int, char **argv) {
    const std::string kind = argv[1];
    half *from = nullptr, *to = nullptr;
    if (kind != "idle") {
        cudaMalloc(&from, BYTES);
        cudaMalloc(&to, BYTES);
        fill<<<1024, 256>>>(from, BYTES / sizeof(half));
    }
    const auto start = Clock::now();
    const auto seconds = [&] { return std::chrono::duration<double>(Clock::now() - start).count(); };
    while (seconds() < std::atof(argv[2])) {
        // A burst is 0.7 s of work in every 2.3 s.
        if (kind == "idle" || (kind == "burst" && int(seconds() * 10) % 23 >= 7)) {
            std::this_thread::sleep_for(std::chrono::milliseconds(10));
            continue;
        }
        for (int i = 0; i < 10; i++) {
            if (kind == "copy") cudaMemcpyAsync(to, from, BYTES, cudaMemcpyDeviceToDevice);
            else multiply<<<dim3(N / 64, N / 64), 32>>>(from, from + N * N, reinterpret_cast<float *>(to));
        }
        if (const cudaError_t error = cudaDeviceSynchronize()) {
            std::fprintf(stderr, "load: %s\n", cudaGetErrorString(error));
            return 1;
        }
    }
}
