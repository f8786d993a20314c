// The float layer for AVX2.
#ifdef __x86_64__
#include <immintrin.h>

#include "../runtime/args.h"

BEGIN_TARGET("avx2,fma,prfchw")
namespace {

#include "vector256.h"

#include "strip.h"

#include "float_pairs.h"

// Pairs of int16 are multiplied at twice the rate of floats.
#define HAS_INT16_DOT
struct Int16Dot {
    using Vector = Ints;
    static constexpr int kDepth = 2;

    // In assembly, since from intrinsics compilers regroup the additions and run out of registers.
    static INLINE Ints dot(Ints sum, Ints weights, const Operand* x) {
        Ints product;
        asm volatile("vpmaddwd %2, %3, %1; vpaddd %1, %0, %0"
                     : "+x"(sum), "=x"(product)
                     : "x"(weights), "x"(Words{} + *x));
        return sum;
    }

    static INLINE void pack(Operand* to, Floats low, Floats high) {
        const __m256i packed = _mm256_packs_epi32(_mm256_cvtps_epi32(low), _mm256_cvtps_epi32(high));
        store(to, _mm256_permute4x64_epi64(packed, 0xd8));
    }

    static INLINE Strip totals(StripOf<Ints> sums) {
        return {_mm256_cvtepi32_ps(__m256i(sums.low)), _mm256_cvtepi32_ps(__m256i(sums.high))};
    }
};

// From pairs of bf16 to pairs of int16.
INLINE Ints round_pairs(const uint8_t* pairs) {
    const Words both = load<Words>(pairs);
    const __m256i first = _mm256_cvtps_epi32(Floats(both << 16)), second = _mm256_cvtps_epi32(Floats(both & 0xffff0000));
    return Ints(_mm256_blend_epi16(first, _mm256_slli_epi32(second, 16), 0xaa));
}

struct E4m3Dot : Int16Dot {
    // Unpacking bytes works within each half of a vector, which has left the middle eight outputs swapped.
    static INLINE Strip totals(StripOf<Ints> sums) {
        const __m256i low = __m256i(sums.low), high = __m256i(sums.high);
        return {_mm256_cvtepi32_ps(_mm256_permute2x128_si256(low, high, 0x20)),
                _mm256_cvtepi32_ps(_mm256_permute2x128_si256(low, high, 0x31))};
    }
};

// It keeps a weight below 2^14. E4M3 spans 18 bits, so its codes below 1/4, of 448, round to the unit.
constexpr float kE4m3Scale = 0x1p-5f;

template <int... kBytes>
INLINE __m256i look_up(__m256i index) {
    return _mm256_shuffle_epi8(_mm256_setr_epi8(char(kBytes)..., char(kBytes)...), index & _mm256_set1_epi8(15));
}

// The low four bits give a factor of 8 to 30, and the high four a signed power of 4.
INLINE StripOf<Ints> widen_e4m3(const uint8_t* pairs, bool) {
    const __m256i zero = {}, low = load<__m256i>(pairs), high = _mm256_srli_epi16(low, 4);
    const __m256i factor = look_up<32, 36, 40, 44, 48, 52, 56, 60, 64, 72, 80, 88, 96, 104, 112, 120>(low);
    const __m256i power_low = look_up<1, 4, 16, 64, 0, 0, 0, 0, -1, -4, -16, -64, 0, 0, 0, 0>(high);
    const __m256i power_high = look_up<0, 0, 0, 0, 1, 4, 16, 64, -1, -1, -1, -1, -1, -4, -16, -64>(high);
    return {Ints(_mm256_mulhrs_epi16(_mm256_unpacklo_epi8(zero, factor), _mm256_unpacklo_epi8(power_low, power_high))),
            Ints(_mm256_mulhrs_epi16(_mm256_unpackhi_epi8(zero, factor), _mm256_unpackhi_epi8(power_low, power_high)))};
}

#include "../ops/float_kernels.h"

}  // namespace
END_TARGET

const FloatKernels kFloatAvx2 = kKernels;
#endif
