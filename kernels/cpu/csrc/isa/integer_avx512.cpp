// The integer layer for AVX-512 with VNNI: Cascade Lake, Zen 4 and later. Sapphire Rapids adds AMX.
#ifdef __x86_64__
#include <immintrin.h>

#include "../runtime/args.h"

BEGIN_TARGET("avx2,fma,prfchw,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")
namespace {

#include "vector512.h"

struct ByteDot {
    static constexpr bool kShortSums = false;
    static constexpr uint8_t kSubtracted = 0;

    // In assembly, since from the intrinsic GCC copies every sum to another register and back.
    static INLINE Words dot(Words sum, Bytes weights, Words operand) {
        asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(operand));
        return sum;
    }
};

#include "../ops/integer_kernels.h"

#include "amx.h"

#include "../ops/amx_integer_span.h"
#include "../ops/amx_linear.h"

}  // namespace
END_TARGET

const IntegerKernels kIntegerAvx512 = kKernels, kIntegerAmx = kAmxKernels;
#endif
