// FP8 E4M3 weights in tiles, as a checkpoint that is already in FP8 keeps them.
#pragma once

struct Fp8 {
    using Dot = E4m3Dot;
    static constexpr char kName[] = "fp8";
    static constexpr int kChunkBytes = 8 * kTile;
    static constexpr float kScale = kE4m3Scale;

    static INLINE auto widen(const uint8_t* chunk, int step, int column) {
        return widen_e4m3(chunk + step * Dot::kDepth / 2 * 2 * kTile + 2 * column, step % 2);
    }
};
