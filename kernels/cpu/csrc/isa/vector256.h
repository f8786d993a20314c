// Vectors of 256 bits, with AVX2.
#pragma once

constexpr int kLanes = 8, kMaxRows = 6;
#include "vector.h"

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

// The low byte of each of 32 lanes.
INLINE void store_bytes(void* to, const Words (&lanes)[4]) {
    const auto pair = [&](int i) { return _mm256_packus_epi32(__m256i(lanes[i] & 255), __m256i(lanes[i + 1] & 255)); };
    const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    store(to, _mm256_permutevar8x32_epi32(_mm256_packus_epi16(pair(0), pair(2)), order));
}

// In assembly, since from the intrinsic GCC first spreads each mask's top bit over its byte.
INLINE __m256i blend(__m256i unset, __m256i set, Bytes mask) {
    __m256i result;
    asm("vpblendvb %3, %2, %1, %0" : "=x"(result) : "x"(unset), "x"(set), "x"(mask));
    return result;
}

// The second half of a table of 64 mirrors the first, which saves two look-ups.
template <int kBits>
struct Table {
    __m256i parts[2];
    Bytes mirror;

    INLINE void fill(const uint8_t* levels) {
        UNROLL for (int i = 0; i < (kBits > 4 ? 2 : 1); ++i)
            parts[i] = _mm256_broadcastsi128_si256(load<__m128i>(levels + 16 * i));
        if constexpr (kBits > 5) mirror = Bytes{} + uint8_t(levels[0] + levels[32]);
    }

    INLINE Bytes look_up(Bytes low, Bytes fifth, Bytes sixth) const {
        __m256i found = _mm256_shuffle_epi8(parts[0], __m256i(low));
        if constexpr (kBits > 4) found = blend(found, _mm256_shuffle_epi8(parts[1], __m256i(low)), fifth);
        if constexpr (kBits > 5) found = blend(found, __m256i(mirror - Bytes(found)), sixth);
        return Bytes(found);
    }
};
