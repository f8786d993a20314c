// The rotation of layouts/rotation.py.
#pragma once

template <int kDistance = 1>
INLINE Floats hadamard_within(Floats value) {
    if constexpr (kDistance < kLanes) {
        const Floats signs = (lane_numbers() & kDistance) == 0 ? splat(1) : splat(-1);
        return hadamard_within<2 * kDistance>(fma(value, signs, exchange<kDistance>(value)));
    }
    return value;
}

// The stages that pair vectors from `stride` up to kCount / 2 times that apart. The first pass also does the lanes.
template <int kCount, bool kFirst>
INLINE void hadamard_across(float* x, int64_t width, int64_t stride) {
    for (float* start = x; start < x + width; start += kCount * stride)
        for (float* at = start; at < start + stride; at += kLanes) {
            Floats values[kCount];
            UNROLL for (int i = 0; i < kCount; ++i)
                values[i] = kFirst ? hadamard_within(load(at + i * stride)) : load(at + i * stride);
            UNROLL for (int distance = 1; distance < kCount; distance *= 2)
                UNROLL for (int i = 0; i < kCount; ++i)
                    if (!(i & distance)) {
                        const Floats a = values[i], b = values[i + distance];
                        values[i] = a + b, values[i + distance] = a - b;
                    }
            UNROLL for (int i = 0; i < kCount; ++i) store(at + i * stride, values[i]);
        }
}

template <bool kFirst>
INLINE void hadamard_pass(float* x, int64_t width, int64_t stride, int64_t block) {
    if (block >= 8 * stride) hadamard_across<8, kFirst>(x, width, stride);
    else if (block == 4 * stride) hadamard_across<4, kFirst>(x, width, stride);
    else hadamard_across<2, kFirst>(x, width, stride);
}

template <int kCount>
INLINE void mix_blocks(const float* x, int64_t block, int64_t blocks, const float* mix, float* out) {
    for (int64_t column = 0; column < block; column += kCount * kLanes)
        for (int64_t to = 0; to < blocks; ++to) {
            Floats sums[kCount] = {};
            for (int64_t from = 0; from < blocks; ++from) {
                const Floats share = splat(mix[to * blocks + from]);
                UNROLL for (int i = 0; i < kCount; ++i)
                    sums[i] = fma(share, load(x + from * block + column + i * kLanes), sums[i]);
            }
            UNROLL for (int i = 0; i < kCount; ++i) store(out + to * block + column + i * kLanes, sums[i]);
        }
}

// `x` has room for twice `width`. Returns where the result lies, still to be multiplied by rotation_scale(width).
inline float* rotate(float* x, int64_t width, const float* mix) {
    const int64_t block = width & -width;
    hadamard_pass<true>(x, width, kLanes, block);
    for (int64_t stride = 8 * kLanes; stride < block; stride *= 8) hadamard_pass<false>(x, width, stride, block);
    if (!mix) return x;
    if (block == 32) mix_blocks<32 / kLanes>(x, block, width / block, mix, x + width);
    else mix_blocks<std::min(8, 64 / kLanes)>(x, block, width / block, mix, x + width);
    return x + width;
}

inline float rotation_scale(int64_t width) { return 1 / std::sqrt(float(width & -width)); }
