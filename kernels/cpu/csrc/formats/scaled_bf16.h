// bfloat16 weights of at most 2^14, in tiles. An instruction set with a product of int16 rounds them to whole numbers.
#pragma once

#include "bf16.h"

struct ScaledBf16 : Bf16 {
    static constexpr char kName[] = "scaled_bf16";

#ifdef HAS_INT16_DOT
    using Dot = Int16Dot;

    static INLINE StripOf<Ints> widen(const uint8_t* chunk, int step, int column) {
        const uint8_t* pairs = chunk + step * 4 * kTile + 4 * column;
        return {round_pairs(pairs), round_pairs(pairs + sizeof(Words))};
    }
#endif
};
