// The dot product of instruction sets with no bf16 instruction: an operand is one float.
#pragma once

constexpr int kMaxRows = 6;

struct RealDot {
    static constexpr int kDepth = 1;
    static constexpr bool kIntegers = false;

    static INLINE Floats dot(Floats sum, Floats weights, const float* x) { return fma(weights, splat(*x), sum); }

    static INLINE void stage(float* to, Floats low, Floats high) {
        store(to, low);
        store(to + kLanes, high);
    }

    static INLINE Strip totals(Strip sums) { return sums; }
};

INLINE Strip widen_pairs(const uint8_t* pairs, bool second) {
    const Words low = load<Words>(pairs), high = load<Words>(pairs + sizeof(Words));
    if (second) return {Floats(low & 0xffff0000), Floats(high & 0xffff0000)};
    return {Floats(low << 16), Floats(high << 16)};
}
