// What the float layers have in common.
#pragma once

// Four bytes of activations, which a dot product broadcasts: a float, or a pair of bf16 or of int16.
using Operand = uint32_t;

// The weights of two dot products: 2 * kLanes columns of a tile, at one step along the inputs.
template <class Vector>
struct StripOf {
    Vector low, high;
};

using Strip = StripOf<Floats>;

struct FloatDot {
    using Vector = Floats;
    static constexpr int kDepth = 1;

    static INLINE Floats dot(Floats sum, Floats weights, const Operand* x) {
        return fma(weights, splat(load<float>(x)), sum);
    }

    static INLINE void pack(Operand* to, Floats low, Floats high) {
        store(to, low);
        store(to + kLanes, high);
    }

    static INLINE Strip totals(Strip sums) { return sums; }
};
