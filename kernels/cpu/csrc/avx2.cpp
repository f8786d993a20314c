// The vector layer for AVX2.
#ifdef __x86_64__
#include <immintrin.h>

#include "args.h"

BEGIN_TARGET("avx2,fma,f16c")
namespace {

constexpr int kLanes = 8;
#include "vector.h"

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

#include "float_dot.h"

using Codes = uint16_t __attribute__((vector_size(16)));

// Moved into a half float, a code is exact, subnormals included, but too small by the difference of the biases.
constexpr float code_unit(Format format) { return format == kFp8 ? 0x1p8f : format == kFp6 ? 0x1p14f : 1; }

template <Format format>
INLINE Strip widen_codes(Codes codes) {
    const __m128i bytes = __m128i(codes);
    if (format == kInt8)
        return {_mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(bytes)),
                _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_srli_si128(bytes, 8)))};
    using Shorts = int16_t __attribute__((vector_size(32)));
    const Shorts wide = Shorts(_mm256_cvtepi8_epi16(bytes));
    const __m256i halves = __m256i(format == kFp8 ? wide << 7 & int16_t(0xbf80) : wide << 10 >> 3 & int16_t(0x8f80));
    return {_mm256_cvtph_ps(_mm256_castsi256_si128(halves)), _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1))};
}

#include "kernels.h"

}  // namespace
END_TARGET

const Kernels kAvx2 = kKernels;
#endif
