// The part of the vector layer that the compiler can write for any width. The including file defines kLanes.
#pragma once

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(4 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(4 * kLanes)));

template <class T = Floats>
INLINE T load(const void* from) {
    T value;
    std::memcpy(&value, from, sizeof value);
    return value;
}

template <class T>
INLINE void store(void* to, T value) {
    std::memcpy(to, &value, sizeof value);
}

// These touch only the first `count` floats, which may be none or more than a vector.
INLINE Floats load_part(const float* from, int64_t count, Floats rest = Floats{}) {
    if (count >= kLanes) [[likely]] return load(from);
    Floats part = rest;  // a copy, or every call would put `rest` on the stack
    if (count > 0) std::memcpy(&part, from, 4 * count);
    return part;
}

INLINE void store_part(float* to, Floats value, int64_t count) {
    if (count >= kLanes) [[likely]] store(to, value);
    else for (int lane = 0; lane < count; ++lane) to[lane] = value[lane];
}

INLINE Floats splat(float value) { return value - Floats{}; }
INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }
INLINE Floats min(Floats a, Floats b) { return a < b ? a : b; }

// For min and max, which against a known constant GCC turns into a comparison and a blend.
INLINE Floats unknown(float constant) {
    Floats value = splat(constant);
    asm("" : VECTOR_REGISTER(value));
    return value;
}

INLINE Floats abs(Floats value) { return Floats(Words(value) & 0x7fffffff); }

INLINE Floats to_floats(Ints value) { return __builtin_convertvector(value, Floats); }

// The nearest integers, for values below 2^22.
INLINE Ints to_ints(Floats value) { return Ints(Words(value + 0x1.8p23f) - 0x4b400000); }

// Each lane changes places with the one whose number differs in the bit kDistance.
template <int kDistance, class Vector, int... kLane>
INLINE Vector exchange(Vector value, std::integer_sequence<int, kLane...>) {
    return __builtin_shufflevector(value, value, (kLane ^ kDistance)...);
}

template <int kDistance, class Vector>
INLINE Vector exchange(Vector value) {
    return exchange<kDistance>(value, std::make_integer_sequence<int, kLanes>());
}

// Gives each lane the total of the kCount that it is among, or of all. It adds only lanes kDistance or more apart.
template <int kCount, int kDistance = 1, class Vector>
INLINE Vector add_lanes(Vector value) {
    if constexpr (kDistance < std::min(kCount, kLanes))
        return add_lanes<kCount, 2 * kDistance>(value + exchange<kDistance>(value));
    return value;
}

INLINE Ints lane_numbers() {
    constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return load<Ints>(kNumbers);
}

template <bool kMax>
INLINE float reduce(Floats value) {
    using Quad = float __attribute__((vector_size(16)));
    Quad quads[kLanes / 4];
    store(quads, value);
    const auto join = [](Quad a, Quad b) { return kMax ? (a > b ? a : b) : a + b; };
    Quad quad = quads[0];
    UNROLL for (int i = 1; i < kLanes / 4; ++i) quad = join(quad, quads[i]);
    quad = join(quad, __builtin_shufflevector(quad, quad, 1, 0, 3, 2));
    return join(quad, __builtin_shufflevector(quad, quad, 2, 3, 0, 1))[0];
}

INLINE float sum_of(Floats value) { return reduce<false>(value); }
INLINE float max_of(Floats value) { return reduce<true>(value); }

// Rounds to the nearest bf16, ties to even, and leaves it in the low half.
INLINE Words to_bf16(Floats value) {
    const Words bits = Words(value);
    return value == value ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : Words{} + 0x7fc0;
}

constexpr float kLog2E = 1.44269504f;

INLINE Floats fma(Floats a, Floats b, Floats c);

// 2 to the x, for x from -126 to 127, within 2e-7. Exactly 1 at 0, and NaN stays NaN.
INLINE Floats exp2_within(Floats x) {
    constexpr float kRounder = 0x1.8p23f + 127;  // adding it leaves the nearest integer, biased, in the low bits
    const Floats shifted = x + kRounder, fraction = x - (shifted - kRounder);
    Floats power = splat(1.32647272e-3f);
    power = fma(power, fraction, splat(9.67151264e-3f));
    power = fma(power, fraction, splat(5.55073374e-2f));
    power = fma(power, fraction, splat(2.40222421e-1f));
    power = fma(power, fraction, splat(6.93146978e-1f));
    power = fma(power, fraction, splat(1));
    return power * Floats(Words(shifted) << 23);
}

INLINE Floats exp2(Floats x) { return x < -126 ? Floats{} : exp2_within(x); }
