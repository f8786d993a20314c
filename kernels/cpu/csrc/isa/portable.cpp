// The vector layer for any CPU: 128-bit vectors, which are NEON on Arm and SSE2 on x86.
#include "../runtime/args.h"
#ifdef __aarch64__
#include <arm_neon.h>
#endif

namespace {

constexpr int kLanes = 4;
#include "vector.h"

INLINE Floats fma(Floats a, Floats b, Floats c) {
#ifdef __aarch64__
    return vfmaq_f32(c, a, b);
#else
    return a * b + c;
#endif
}

#include "float_dot.h"

using CodeDot = RealDot;
using Codes = uint16_t __attribute__((vector_size(16)));

constexpr float code_unit(Format format) { return format == kFp6 ? 64 : 1; }

template <Format format>
INLINE Floats widen_lanes(Ints codes) {
    if (format == kInt8) return __builtin_convertvector(codes, Floats);
    // E2M3 is read as the E4M3 of a 64th of its value. Subnormal floats are slow, so those codes go by way of integers.
    const Ints size = codes & (format == kFp6 ? 31 : 127);
    const Words sign = Words(codes) << (format == kFp6 ? 26 : 24) & 0x80000000;
    const Floats value = size < 8 ? __builtin_convertvector(size, Floats) * 0x1p-9f : Floats((size + (120 << 3)) << 20);
    return Floats(Words(value) | sign);
}

template <Format format>
INLINE Strip widen_codes(Codes codes, bool second) {
    const Codes on_top = second ? codes : codes << 8;
    const Ints low = Ints(__builtin_shufflevector(on_top, on_top, 0, 0, 1, 1, 2, 2, 3, 3)) >> 24;
    const Ints high = Ints(__builtin_shufflevector(on_top, on_top, 4, 4, 5, 5, 6, 6, 7, 7)) >> 24;
    return {widen_lanes<format>(low), widen_lanes<format>(high)};
}

#include "../ops/kernels.h"

}  // namespace

const Kernels kPortable = kKernels;
