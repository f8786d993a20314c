// bf16 on instruction sets with no instruction for it: each half of a pair becomes a float.
#pragma once

using Bf16Dot = FloatDot;

INLINE Strip widen_pairs(const uint8_t* pairs, bool second) {
    const Words low = load<Words>(pairs), high = load<Words>(pairs + sizeof(Words));
    if (second) return {Floats(low & 0xffff0000), Floats(high & 0xffff0000)};
    return {Floats(low << 16), Floats(high << 16)};
}
