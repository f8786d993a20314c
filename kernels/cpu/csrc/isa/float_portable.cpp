// The float layer for any CPU.
#include "../runtime/args.h"

namespace {

#include "vector128.h"

#include "strip.h"

#include "float_pairs.h"

using E4m3Dot = FloatDot;
constexpr float kE4m3Scale = 1;

// Subnormal floats are slow, so those codes go by way of integers.
INLINE Floats widen_lanes(Ints codes) {
    const Ints size = codes & 127;
    const Floats value = size < 8 ? to_floats(size) * 0x1p-9f : Floats((size + (120 << 3)) << 20);
    return Floats(Words(value) | (Words(codes) << 24 & 0x80000000));
}

INLINE Strip widen_e4m3(const uint8_t* pairs, bool second) {
    const Halves codes = load<Halves>(pairs), on_top = second ? codes : codes << 8;
    return {widen_lanes(Ints(__builtin_shufflevector(on_top, on_top, 0, 0, 1, 1, 2, 2, 3, 3)) >> 24),
            widen_lanes(Ints(__builtin_shufflevector(on_top, on_top, 4, 4, 5, 5, 6, 6, 7, 7)) >> 24)};
}

#include "../ops/float_kernels.h"

}  // namespace

const FloatKernels kFloatPortable = kKernels;
