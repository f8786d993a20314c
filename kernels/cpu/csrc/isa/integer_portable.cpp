// The integer layer for any CPU.
#include "../runtime/args.h"

namespace {

#include "vector128.h"

// Products and their sums wrap around in 16 bits, and a finished sum is within them again.
struct ByteDot {
    using Shorts = int16_t __attribute__((vector_size(16)));
    static constexpr bool kShortSums = true;
    static constexpr uint8_t kSubtracted = 0;

    static INLINE Words dot(Words sum, Bytes weights, Words operand) {
        const Halves even = Halves(Shorts(Halves(operand) << 8) >> 8), odd = Halves(Shorts(operand) >> 8);
        sum = Words(Halves(sum) + (Halves(weights) & 255) * even + (Halves(weights) >> 8) * odd);
        asm("" : VECTOR_REGISTER(sum));  // else compilers regroup the additions and run out of registers
        return sum;
    }

    static INLINE Words product(Bytes weights, Words operand) { return dot(Words{}, weights, operand); }

    static INLINE Words add_halves(Words sum, uint32_t factors = 0x10001) {
#ifdef __SSE2__
        return Words(__builtin_ia32_pmaddwd128(Shorts(sum), Shorts(Words{} + factors)));
#else
        return Words(Ints(sum << 16) >> 16) * (factors & 0xffff) + Words(Ints(sum) >> 16) * (factors >> 16);
#endif
    }
};

#include "../ops/integer_kernels.h"

}  // namespace

const IntegerKernels kIntegerPortable = kKernels;
