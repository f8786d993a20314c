// The formats of the KV cache, as memory/paged.py lays them out.
//
// Keys and values are both read in chunks: 8 steps along the summed dimension, each `columns` wide.
#pragma once

struct Bf16Kv {
    using Dot = Bf16Dot;
    static constexpr int kItemBytes = 2, kColumnBytes = 4;
    static constexpr bool kScaled = false;

    static INLINE Strip widen(const uint8_t* chunk, int64_t columns, int step, int column) {
        return widen_pairs(chunk + (step * Dot::kDepth / 2 * columns + column) * kColumnBytes, step % 2);
    }
};

// Keys are rotated. A head's values in a block are followed by a scale for each key, and then one for each value.
struct Int8Kv {
    using Dot = FloatDot;
    static constexpr int kItemBytes = 1, kColumnBytes = 1;
    static constexpr bool kScaled = true;

    static INLINE Strip widen(const uint8_t* chunk, int64_t columns, int step, int column) {
        return {widen_int8(chunk + step * columns + column), widen_int8(chunk + step * columns + column + kLanes)};
    }
};
