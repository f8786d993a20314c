// Vectors of 256 bits, with AVX2.
#pragma once

constexpr int kLanes = 8, kMaxRows = 6;
#include "vector.h"

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

// In assembly, since from the intrinsic GCC first spreads each mask's top bit over its byte.
INLINE __m256i blend(__m256i unset, __m256i set, Bytes mask) {
    asm("vpblendvb %2, %1, %0, %0" : "+x"(unset) : "x"(set), "x"(mask));
    return unset;
}

template <int kBits>
struct Table {
    __m256i parts[1 << (kBits - 4)];

    INLINE void fill(const uint8_t* levels) {
        UNROLL for (int i = 0; i < 1 << (kBits - 4); ++i)
            parts[i] = _mm256_broadcastsi128_si256(load<__m128i>(levels + 16 * i));
    }

    INLINE Bytes look_up(Bytes low, Bytes fifth, Bytes sixth) const {
        __m256i found[4];
        UNROLL for (int i = 0; i < 1 << (kBits - 4); ++i) found[i] = _mm256_shuffle_epi8(parts[i], __m256i(low));
        if constexpr (kBits > 4) found[0] = blend(found[0], found[1], fifth);
        if constexpr (kBits > 5) found[0] = blend(found[0], blend(found[2], found[3], fifth), sixth);
        return Bytes(found[0]);
    }
};
