// The integer layer for Arm's dot product: Graviton 2, Apple M1, Raspberry Pi 5 and later.
#ifdef __aarch64__
#include "../runtime/args.h"

namespace {

#include "vector128.h"

struct ByteDot {
    static constexpr bool kShortSums = false;
    static constexpr uint8_t kSubtracted = 120;

    // In assembly, so that the rest of the file needs no newer architecture.
    static INLINE Words dot(Words sum, Bytes weights, Words operand) {
        asm(".arch armv8.2-a+dotprod\n sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(weights), "w"(operand));
        return sum;
    }
};

#include "../ops/integer_kernels.h"

}  // namespace

const IntegerKernels kIntegerNeon = kKernels;
#endif
