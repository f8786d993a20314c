// bfloat16 weights in tiles.
#pragma once

struct Bf16 {
    using Dot = Bf16Dot;
    static constexpr char kName[] = "bf16";
    static constexpr int kChunkBytes = 8 * kTile * 2;
    static constexpr float kScale = 1;

    static INLINE Strip widen(const uint8_t* chunk, int step, int column) {
        return widen_pairs(chunk + step * Dot::kDepth / 2 * 4 * kTile + 4 * column, step % 2);
    }
};
