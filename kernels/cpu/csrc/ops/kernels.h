// Every kernel, written once. Each instruction set's file includes this after its vector layer, which is vector.h and:
//
//   kMaxRows           rows whose sums fit in registers
//   fma                a * b + c
//   RealDot, CodeDot   the dot products for bf16 (weights and KV), and for 8-bit and 6-bit weights. Each has
//     kDepth           inputs in one operand
//     dot              sum + weights . broadcast(*x)
//     stage            two vectors of activations to operands
//     kIntegers        if operands and sums are integers
//     totals           sums to floats, in the order of their outputs
//   widen_pairs        pairs of bf16 to operands; at a depth of 1, the first or the second of each pair
//   widen_codes        pairs of codes likewise, in units of code_unit(format)
#pragma once

#include "product.h"

#include "attention.h"
#include "linear.h"
#include "rows.h"
#include "sample.h"

Scratch scratch(const Args& op) {
    switch (op.kind) {
        case kLinear: return linear::scratch(op);
        case kAttention: return attention::scratch(op);
        case kSample: return sample::scratch(op);
        default: return {};
    }
}

int64_t begin(const Args& op, uint8_t* shared) {
    switch (op.kind) {
        case kLinear: return linear::tasks(op);
        case kAttention: return attention::begin(op, shared);
        case kSample: return *op.live;
        default: return rows::tasks(op);
    }
}

void run(const Args& op, int64_t task, Worker& worker) {
    switch (op.kind) {
        case kEmbed: return rows::run<rows::embed>(op, task);
        case kGather: return rows::run<rows::gather>(op, task);
        case kRopeStore: return rows::run<rows::rope_store>(op, task);
        case kAttention: return attention::run(op, task, worker);
        case kSample: return sample::run(op, task, worker);
        case kLinear:
            switch (op.format) {
                case kFp8: return linear::run<kFp8>(op, task, worker);
                case kInt8: return linear::run<kInt8>(op, task, worker);
                case kFp6: return linear::run<kFp6>(op, task, worker);
                case kBf16: return linear::run<kBf16>(op, task, worker);
            }
    }
}

// The two ceilings that benchmarks compare with: reading memory, and the dot product with nothing to load.
void read(const uint8_t* memory, int64_t bytes) {
    Words seen = {};
    for (int64_t line = 0; line < bytes; line += 64) {
        prefetch(memory + line + 4096);
        UNROLL for (int i = 0; i < 64; i += sizeof seen) seen |= load<Words>(memory + line + i);
    }
    [[maybe_unused]] volatile float sink = sum_of(Floats(seen));
}

double burn() {
    constexpr int kRounds = 4096, kSums = 2 * kMaxRows;
    volatile float seed = 1;
    const float x = seed;
    Floats weights = splat(seed);
    Floats sums[kSums], total = {};
    PRAGMA(GCC unroll 24) for (int i = 0; i < kSums; ++i) sums[i] = splat(seed);
    for (int round = 0; round < kRounds; ++round)
        PRAGMA(GCC unroll 24) for (int i = 0; i < kSums; ++i) {
            asm volatile("" : VECTOR_REGISTER(weights));  // else one product would serve every sum
            sums[i] = CodeDot::dot(sums[i], weights, &x);
        }
    PRAGMA(GCC unroll 24) for (int i = 0; i < kSums; ++i) total += sums[i];
    seed = sum_of(total);
    return 2.0 * kRounds * kSums * kLanes * CodeDot::kDepth;
}

constexpr Kernels kKernels = {scratch, begin, run, read, burn};
