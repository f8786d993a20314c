// The vector layer for AVX-512 with BF16 and VBMI: Zen 4, Sapphire Rapids and later.
#ifdef __x86_64__
#include <immintrin.h>

#include "../runtime/args.h"

namespace {

// The two bytes of the bf16 of each code. vdpbf16ps flushes subnormals, so shifting a code into place is not exact.
struct Table {
    alignas(64) uint8_t low[128], high[128];
};

constexpr Table make_table(Format format) {
    Table table{};
    for (int code = 0; code < 128; ++code) {
        const int exponent = code >> 3 & (format == kFp6 ? 3 : 15), mantissa = code & 7;
        const float steps = exponent ? (8 + mantissa) << (exponent - 1) : mantissa;
        const float value = format == kInt8 ? code : format == kFp8 ? steps / 512 : code & 32 ? -steps / 8 : steps / 8;
        table.low[code] = std::bit_cast<uint32_t>(value) >> 16 & 255;
        table.high[code] = std::bit_cast<uint32_t>(value) >> 24;
    }
    return table;
}

template <Format format>
constexpr Table kTable = make_table(format);

}  // namespace

BEGIN_TARGET("avx2,fma,prfchw,avx512f,avx512bw,avx512dq,avx512vl,avx512vbmi,avx512bf16")
namespace {

constexpr int kLanes = 16;
#include "vector.h"

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

constexpr int kMaxRows = 12;

// An operand is a pair of bf16 in the bits of a float.
struct RealDot {
    static constexpr int kDepth = 2;
    static constexpr bool kIntegers = false;

    static INLINE Floats dot(Floats sum, Floats weights, const float* x) {
        return _mm512_dpbf16_ps(sum, (__m512bh)weights, (__m512bh)_mm512_set1_ps(*x));
    }

    static INLINE void stage(float* to, Floats low, Floats high) { store(to, _mm512_cvtne2ps_pbh(high, low)); }

    static INLINE Strip totals(Strip sums) { return sums; }
};

// Unpacking bytes works within each quarter of a vector, so the two halves of a strip hold four outputs by turns.
struct CodeDot : RealDot {
    static INLINE Strip totals(Strip sums) {
        const Ints lanes = lane_numbers(), source = lanes % 4 + lanes / 8 * 4 + lanes / 4 % 2 * kLanes;
        return {_mm512_permutex2var_ps(sums.low, __m512i(source), sums.high),
                _mm512_permutex2var_ps(sums.low, __m512i(source + 8), sums.high)};
    }
};

INLINE Strip widen_pairs(const uint8_t* pairs, bool) { return {load(pairs), load(pairs + 64)}; }

using Codes = uint16_t __attribute__((vector_size(64)));

constexpr float code_unit(Format) { return 1; }

template <Format format>
INLINE __m512i look_up(const uint8_t* table, __m512i codes) {
    if (format == kFp6) return _mm512_permutexvar_epi8(codes, load<__m512i>(table));
    return _mm512_permutex2var_epi8(load<__m512i>(table), codes, load<__m512i>(table + 64));
}

template <Format format>
INLINE Strip widen_codes(Codes stored, bool) {
    const __m512i codes = __m512i(stored);
    const __m512i index = format == kInt8 ? _mm512_abs_epi8(codes) : codes;
    const __m512i low = look_up<format>(kTable<format>.low, index);
    __m512i high = look_up<format>(kTable<format>.high, index);
    if (format != kFp6) high |= codes & _mm512_set1_epi8(-128);
    return {Floats(_mm512_unpacklo_epi8(low, high)), Floats(_mm512_unpackhi_epi8(low, high))};
}

#include "../ops/kernels.h"

}  // namespace
END_TARGET

const Kernels kAvx512 = kKernels;
#endif
