// The integer layer for AVX-VNNI: Alder Lake and later.
#ifdef __x86_64__
#include <immintrin.h>

#include "../runtime/args.h"

BEGIN_TARGET("avx2,fma,prfchw,avxvnni")
namespace {

#include "vector256.h"

struct ByteDot {
    static constexpr bool kShortSums = false;
    static constexpr uint8_t kSubtracted = 0;

    // In assembly, since from the intrinsic GCC copies every sum to another register and back.
    static INLINE Words dot(Words sum, Bytes weights, Words operand) {
        asm volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(weights), "x"(operand));
        return sum;
    }
};

#include "../ops/integer_kernels.h"

}  // namespace
END_TARGET

const IntegerKernels kIntegerAvxVnni = kKernels;
#endif
