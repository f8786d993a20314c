// Vectors of 128 bits, which are NEON on Arm and SSE2 on x86.
#pragma once

constexpr int kLanes = 4, kMaxRows = 6;
#include "vector.h"

INLINE Floats fma(Floats a, Floats b, Floats c) {
#ifdef __aarch64__
    return vfmaq_f32(c, a, b);
#else
    return a * b + c;
#endif
}

// The low byte of each of 32 lanes.
INLINE void store_bytes(void* to, const Words (&lanes)[8]) {
    const auto narrow = [](auto a, auto b) {
        return __builtin_shufflevector(Bytes(a), Bytes(b), 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
    };
    UNROLL for (int i = 0; i < 8; i += 4)
        store(static_cast<uint8_t*>(to) + 4 * i, narrow(narrow(lanes[i], lanes[i + 1]), narrow(lanes[i + 2], lanes[i + 3])));
}

template <int kBits>
struct Table {
    alignas(16) uint8_t levels[1 << kBits];

    INLINE void fill(const uint8_t* from) { std::memcpy(levels, from, sizeof levels); }

    INLINE Bytes look_up(Bytes low, Bytes fifth, Bytes sixth) const {
        Bytes codes = low | (fifth >> 3 & 16) | (sixth >> 2 & 32);
#ifdef __aarch64__
        if constexpr (kBits == 4) return vqtbl1q_u8(vld1q_u8(levels), codes);
        else if constexpr (kBits == 5) return vqtbl2q_u8(vld1q_u8_x2(levels), codes);
        else return vqtbl4q_u8(vld1q_u8_x4(levels), codes);
#else
        uint8_t bytes[16];
        store(bytes, codes);
        PRAGMA(GCC unroll 1) for (uint8_t& byte : bytes) byte = levels[byte];
        return load<Bytes>(bytes);
#endif
    }
};
