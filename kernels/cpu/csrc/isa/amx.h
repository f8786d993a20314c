// AMX: eight registers of up to 16 rows of 64 bytes. Each row of a product depends on that row of operands alone.
#pragma once

namespace amx {

constexpr int kRows = 16, kBytes = 64;

// A block of sums is two registers wide, and one or two high.
enum Register { kSums = 0, kOperands = 4, kWeights = 6 };

// torch may use the registers between two ops, so each op sets them up again. `depth` is a row's bytes of operands.
INLINE void configure(int rows, int depth = kBytes) {
    struct alignas(64) {
        uint8_t palette = 1, reserved[15] = {};
        uint16_t bytes[16] = {};
        uint8_t rows[16] = {};
    } shape;
    UNROLL for (int i = 0; i < 8; ++i) {
        shape.bytes[i] = kOperands <= i && i < kWeights ? depth : kBytes;
        shape.rows[i] = i < kWeights ? rows : depth / 4;
    }
    asm volatile("ldtilecfg %0" : : "m"(shape));
}

// In assembly, since GCC's intrinsics take only literal numbers and do not tell it that they touch memory.
template <int kTo, bool kOnce = false>
INLINE void load(const void* from, int64_t stride) {
#define LOAD(name) asm volatile(name " (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride), "n"(kTo) : "memory")
    if constexpr (kOnce) LOAD("tileloaddt1");  // leaves L1 to what is read again
    else LOAD("tileloadd");
#undef LOAD
}

template <int kFrom>
INLINE void store(void* to, int64_t stride) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(stride), "n"(kFrom) : "memory");
}

// What the weights are: pairs of bf16, as the operands then are, or bytes in fours, against signed ones.
enum Items { kBf16, kUnsigned, kSigned };

// The sums of some rows and 32 columns.
template <Items kItems, int kHalf>
struct Sums {
    static constexpr int kLeft = kSums + 2 * kHalf, kRight = kLeft + 1, kX = kOperands + kHalf;
    static constexpr bool kOnce = kItems == kUnsigned;  // a linear op's operands

    static INLINE void clear() { asm volatile("tilezero %%tmm%c0; tilezero %%tmm%c1" : : "n"(kLeft), "n"(kRight)); }

    template <int kSide>
    static INLINE void dot() {
        constexpr int kSum = kLeft + kSide, kWeight = kWeights + kSide;
#define DOT(name) asm volatile(name " %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "n"(kSum), "n"(kX), "n"(kWeight))
        if constexpr (kItems == kBf16) DOT("tdpbf16ps");
        else if constexpr (kItems == kSigned) DOT("tdpbssd");
        else DOT("tdpbsud");
#undef DOT
    }

    static INLINE void add(const void* x, int64_t x_stride, const uint8_t* weights, int64_t stride) {
        load<kX, kOnce>(x, x_stride);
        load<kWeights>(weights, stride), dot<0>();
        load<kWeights + 1>(weights + kBytes, stride), dot<1>();
    }

    // With the weights that the other half has just loaded.
    static INLINE void add(const void* x, int64_t x_stride) { load<kX, kOnce>(x, x_stride), dot<0>(), dot<1>(); }

    static INLINE void write(void* to, int64_t stride) {
        store<kLeft>(to, stride), store<kRight>(static_cast<uint8_t*>(to) + kBytes, stride);
    }
};

}  // namespace amx
