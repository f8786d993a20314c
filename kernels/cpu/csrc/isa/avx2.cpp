// The vector layer for AVX2.
#ifdef __x86_64__
#include <immintrin.h>

#include "../runtime/args.h"

BEGIN_TARGET("avx2,fma,prfchw")
namespace {

constexpr int kLanes = 8;
#include "vector.h"

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

#include "float_dot.h"

// Codes are multiplied as pairs of int16, at twice the rate of floats. Operands and sums only borrow a float's bits.
struct CodeDot {
    static constexpr int kDepth = 2;
    static constexpr bool kIntegers = true;

    // In assembly, since from intrinsics compilers regroup the additions and run out of registers.
    static INLINE Floats dot(Floats sum, Floats weights, const float* x) {
        Floats product;
        asm volatile("vpmaddwd %2, %3, %1; vpaddd %1, %0, %0"
                     : "+x"(sum), "=x"(product)
                     : "x"(weights), "x"(splat(*x)));
        return sum;
    }

    static INLINE void stage(float* to, Floats low, Floats high) {
        const __m256i packed = _mm256_packs_epi32(_mm256_cvtps_epi32(low), _mm256_cvtps_epi32(high));
        store(to, _mm256_permute4x64_epi64(packed, 0xd8));
    }

    // Unpacking bytes works within each half of a vector, which has left the middle eight outputs swapped.
    static INLINE Strip totals(Strip sums) {
        const __m256i low = __m256i(sums.low), high = __m256i(sums.high);
        return {_mm256_cvtepi32_ps(_mm256_permute2x128_si256(low, high, 0x20)),
                _mm256_cvtepi32_ps(_mm256_permute2x128_si256(low, high, 0x31))};
    }
};

using Codes = uint16_t __attribute__((vector_size(32)));

// Each unit keeps a weight below 2^14. E4M3 spans 18 bits, so its codes below 1/4, of 448, round to the unit.
constexpr float code_unit(Format format) { return format == kFp8 ? 0x1p-5f : format == kFp6 ? 0x1p-11f : 0x1p-7f; }

template <int... kBytes>
INLINE __m256i look_up(__m256i index) {
    return _mm256_shuffle_epi8(_mm256_setr_epi8(char(kBytes)..., char(kBytes)...), index);
}

INLINE __m256i masked(Codes codes, uint8_t mask) { return __m256i(codes) & _mm256_set1_epi8(mask); }

template <Format format>
INLINE Strip widen_codes(Codes codes, bool) {
    const __m256i zero = {};
    if (format == kFp8) {  // the low four bits give a factor of 8 to 30, and the high four a signed power of 4
        const __m256i low = masked(codes, 15), high = masked(codes >> 4, 15);
        const __m256i factor = look_up<32, 36, 40, 44, 48, 52, 56, 60, 64, 72, 80, 88, 96, 104, 112, 120>(low);
        const __m256i power_low = look_up<1, 4, 16, 64, 0, 0, 0, 0, -1, -4, -16, -64, 0, 0, 0, 0>(high);
        const __m256i power_high = look_up<0, 0, 0, 0, 1, 4, 16, 64, -1, -1, -1, -1, -1, -4, -16, -64>(high);
        return {Floats(_mm256_mulhrs_epi16(_mm256_unpacklo_epi8(zero, factor),
                                           _mm256_unpacklo_epi8(power_low, power_high))),
                Floats(_mm256_mulhrs_epi16(_mm256_unpackhi_epi8(zero, factor),
                                           _mm256_unpackhi_epi8(power_low, power_high)))};
    }
    __m256i bytes = __m256i(codes);
    if (format == kFp6) {  // in eighths, the first 16 codes are their own values; a negative index looks up zero
        const __m256i size = masked(codes, 31), index = _mm256_sub_epi8(size, _mm256_set1_epi8(16));
        const __m256i excess = look_up<0, 1, 2, 3, 4, 5, 6, 7, 8, 11, 14, 17, 20, 23, 26, 29>(index);
        bytes = _mm256_sign_epi8(_mm256_add_epi8(size, excess), __m256i(codes << 2));
    }
    const __m256i low = _mm256_unpacklo_epi8(zero, bytes), high = _mm256_unpackhi_epi8(zero, bytes);
    if (format == kFp6) return {Floats(low), Floats(high)};
    return {Floats(_mm256_srai_epi16(low, 1)), Floats(_mm256_srai_epi16(high, 1))};
}

#include "../ops/kernels.h"

}  // namespace
END_TARGET

const Kernels kAvx2 = kKernels;
#endif
