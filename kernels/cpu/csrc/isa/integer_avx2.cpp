// The integer layer for AVX2.
#ifdef __x86_64__
#include <immintrin.h>

#include "../runtime/args.h"

BEGIN_TARGET("avx2,fma,prfchw")
namespace {

#include "vector256.h"

struct ByteDot {
    static constexpr bool kShortSums = true;
    static constexpr uint8_t kSubtracted = 0;

    // In assembly, since from intrinsics compilers regroup the additions and run out of registers.
    static INLINE Words dot(Words sum, Bytes weights, Words operand) {
        Words product;
        asm volatile("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0"
                     : "+x"(sum), "=x"(product)
                     : "x"(weights), "x"(operand));
        return sum;
    }

    static INLINE Words product(Bytes weights, Words operand) {
        Words sum;
        asm volatile("vpmaddubsw %2, %1, %0" : "=x"(sum) : "x"(weights), "x"(operand));
        return sum;
    }

    static INLINE Words add_halves(Words sum, uint32_t factors = 0x10001) {
        return Words(_mm256_madd_epi16(__m256i(sum), _mm256_set1_epi32(factors)));
    }
};

#include "../ops/integer_kernels.h"

}  // namespace
END_TARGET

const IntegerKernels kIntegerAvx2 = kKernels;
#endif
