// Vectors of 512 bits, with AVX-512.
#pragma once

constexpr int kLanes = 16, kMaxRows = 12;
#include "vector.h"

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

// The low byte of each of 32 lanes.
INLINE void store_bytes(void* to, const Words (&lanes)[2]) {
    const Ints even = lane_numbers() * 0x40004 + 0x20000;  // the numbers 0, 2, 4 and so on, in 16 bits
    store(to, _mm512_cvtepi16_epi8(_mm512_permutex2var_epi16(__m512i(lanes[0]), __m512i(even), __m512i(lanes[1]))));
}

template <int kBits>
struct Table {
    __m512i parts[1 << (kBits - 4)];

    INLINE void fill(const uint8_t* levels) {
        UNROLL for (int i = 0; i < 1 << (kBits - 4); ++i)
            parts[i] = _mm512_broadcast_i32x4(load<__m128i>(levels + 16 * i));
    }

    INLINE __m512i look_up_in_half(int half, __m512i low, __mmask64 fifth) const {
        const __m512i found = _mm512_shuffle_epi8(parts[2 * half], low);
        if constexpr (kBits == 4) return found;
        else return _mm512_mask_shuffle_epi8(found, fifth, parts[2 * half + 1], low);
    }

    INLINE Bytes look_up(Bytes low, Bytes fifth, Bytes sixth) const {
        const __mmask64 fifths = _mm512_movepi8_mask(__m512i(fifth)), sixths = _mm512_movepi8_mask(__m512i(sixth));
        const __m512i found = look_up_in_half(0, __m512i(low), fifths);
        if constexpr (kBits < 6) return Bytes(found);
        else return Bytes(_mm512_mask_blend_epi8(sixths, found, look_up_in_half(1, __m512i(low), fifths)));
    }
};
