// The float layer for AVX-512 with BF16 and VBMI: Zen 4, Sapphire Rapids and later. The latter add AMX.
#ifdef __x86_64__
#include <immintrin.h>

#include "../runtime/args.h"

namespace {

// The two bytes of the bf16 of each E4M3 code. vdpbf16ps flushes subnormals, so a shift would not be exact.
struct E4m3Table {
    alignas(64) uint8_t low[128], high[128];
};

constexpr E4m3Table make_table() {
    E4m3Table table{};
    for (int code = 0; code < 128; ++code) {
        const int exponent = code >> 3, mantissa = code & 7;
        const float steps = exponent ? (8 + mantissa) << (exponent - 1) : mantissa;
        const float value = steps / 512;
        table.low[code] = std::bit_cast<uint32_t>(value) >> 16 & 255;
        table.high[code] = std::bit_cast<uint32_t>(value) >> 24;
    }
    return table;
}

constexpr E4m3Table kTable = make_table();

}  // namespace

BEGIN_TARGET("avx2,fma,prfchw,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512vbmi,avx512bf16")
namespace {

#include "vector512.h"

#include "strip.h"

// A lane of weights is a pair of bf16.
struct Bf16Dot {
    using Vector = Floats;
    static constexpr int kDepth = 2;

    static INLINE Floats dot(Floats sum, Floats weights, const Operand* x) {
        return _mm512_dpbf16_ps(sum, (__m512bh)weights, (__m512bh)_mm512_set1_ps(load<float>(x)));
    }

    static INLINE void pack(Operand* to, Floats low, Floats high) { store(to, _mm512_cvtne2ps_pbh(high, low)); }

    static INLINE Strip totals(Strip sums) { return sums; }
};

// As fast as pairs of bf16, and it keeps more bits of the large activations, to which classifiers are sensitive.
#define HAS_INT16_DOT
struct Int16Dot {
    using Vector = Ints;
    static constexpr int kDepth = 2;

    static INLINE Ints dot(Ints sum, Ints weights, const Operand* x) {
        asm volatile("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(Words{} + *x));
        return sum;
    }

    static INLINE void pack(Operand* to, Floats low, Floats high) {
        store(to, _mm512_cvtsepi32_epi16(_mm512_cvtps_epi32(low)));
        store(to + kLanes / 2, _mm512_cvtsepi32_epi16(_mm512_cvtps_epi32(high)));
    }

    static INLINE Strip totals(StripOf<Ints> sums) { return {to_floats(sums.low), to_floats(sums.high)}; }
};

// From pairs of bf16 to pairs of int16.
INLINE Ints round_pairs(const uint8_t* pairs) {
    const Words both = load<Words>(pairs);
    const __m512i first = _mm512_cvtps_epi32(Floats(both << 16)), second = _mm512_cvtps_epi32(Floats(both & 0xffff0000));
    return Ints(_mm512_mask_blend_epi16(0xaaaaaaaa, first, _mm512_slli_epi32(second, 16)));
}

// Unpacking bytes works within each quarter of a vector, so the two halves of a strip hold four outputs by turns.
struct E4m3Dot : Bf16Dot {
    static INLINE Strip totals(Strip sums) {
        const Ints lanes = lane_numbers(), source = lanes % 4 + lanes / 8 * 4 + lanes / 4 % 2 * kLanes;
        return {_mm512_permutex2var_ps(sums.low, __m512i(source), sums.high),
                _mm512_permutex2var_ps(sums.low, __m512i(source + 8), sums.high)};
    }
};

INLINE Strip widen_pairs(const uint8_t* pairs, bool) { return {load(pairs), load(pairs + 64)}; }

constexpr float kE4m3Scale = 1;

INLINE __m512i look_up(const uint8_t* table, __m512i codes) {
    return _mm512_permutex2var_epi8(load<__m512i>(table), codes, load<__m512i>(table + 64));
}

INLINE Strip widen_e4m3(const uint8_t* pairs, bool) {
    const __m512i codes = load<__m512i>(pairs);
    const __m512i low = look_up(kTable.low, codes);
    const __m512i high = look_up(kTable.high, codes) | (codes & _mm512_set1_epi8(-128));
    return {Floats(_mm512_unpacklo_epi8(low, high)), Floats(_mm512_unpackhi_epi8(low, high))};
}

#include "../ops/float_kernels.h"

#include "amx.h"

#include "../ops/amx_float_span.h"

}  // namespace
END_TARGET

const FloatKernels kFloatAvx512 = kKernels, kFloatAmx = kAmxKernels;
#endif
