// The ops on rotated weights and on the int8 KV, written once. Each integer layer includes this after vector.h and:
//
//   kMaxRows        rows whose sums fit in registers
//   fma             a * b + c
//   Table<bits>     fill takes a format's levels. look_up takes the low four bits of codes, and bytes with their fifth
//                   and their sixth bits on top
//   ByteDot         the dot product of four unsigned weights and four signed operands in each lane. It has
//     kSubtracted   what must first be taken from the weights, if it wants them signed
//     kShortSums    if a lane's sum is two halves of 16 bits, which add_halves must join every few steps.
//                   It can give each a factor. `product` starts such a sum
#pragma once

#include "../formats/levels.h"
#include "prefetch.h"
#include "epilogue.h"
#include "passes.h"
#include "rotate.h"

#include "integer_linear.h"
#include "integer_span.h"
#include "rescore.h"

namespace integer {

// A token's values are a column of its tile, and the rotation undoes itself.
template <int kBits>
void embed(const Args& op, int64_t row, float* buffer) {
    const Levels<kBits> levels(op);
    const int64_t token = op.index[row], width = round_up(op.inputs, kGroup);
    for (int step = 0; step < width / 4; ++step) {
        uint8_t bytes[4 * kLanes];
        store(bytes, levels.read(op.weight + token / kTile * op.tile_bytes, step, token % kTile / kLanes * kLanes));
        for (int input = 0; input < 4; ++input)
            buffer[step / 16 * kGroup + step % 16 + input * 16] = bytes[token % kLanes * 4 + input] - kZero;
    }
    const float *values = rotate(buffer, width, op.mix), scale = op.scale[token] * rotation_scale(width);
    for (int64_t i = 0; i < op.outputs; i += kLanes)
        store_part(op.out + row * op.outputs + i, load(values + i) * load(op.balance + i) * scale, op.outputs - i);
}

Scratch scratch(const Args& op) {
    switch (op.kind) {
        case kLinear: return Sizes(op).scratch();
        case kAttention: return attention::scratch<attention::IntegerSpan<>>(op);
        case kRoughHead: return head::rough_scratch(op);
        case kSample: return head::sample_scratch(op);
        default: return {4 * 2 * round_up(op.inputs, kGroup)};
    }
}

int64_t begin(const Args& op, int64_t round, uint8_t* shared) {
    switch (op.kind) {
        case kLinear: return linear_tasks(op, round);
        case kAttention: return round ? 0 : attention::begin(op, shared);
        case kRoughHead: return round ? 0 : head::rough_tasks(op);
        case kSample: return head::sample_tasks(op, shared, round);
        default: return round ? 0 : *op.live;
    }
}

void run(const Args& op, int64_t task, Worker& worker) {
    float* buffer = worker.floats();
    switch (op.kind) {
        case kLinear: return with_bits(op.bits, [&]<int kBits>() { linear<kBits>(op, task, worker); });
        case kAttention: return attention::run<attention::IntegerSpan<>>(op, task, worker);
        case kRoughHead: return head::run_rough(op, task, worker);
        case kSample: return head::run_sample(op, task, worker);
        default: return with_bits(op.bits, [&]<int kBits>() { embed<kBits>(op, task, buffer); });
    }
}

// The ceiling that benchmarks hold prefill to: the dot product with nothing to load.
double multiply_in_registers() {
    constexpr int kRounds = 4096, kSums = 2 * kMaxRows;
    volatile uint32_t seed = 1;
    Words operand = Words{} + uint32_t(seed), sums[kSums] = {}, total = {};
    for (int round = 0; round < kRounds; ++round)
        PRAGMA(GCC unroll 24) for (int i = 0; i < kSums; ++i) {
            asm volatile("" : VECTOR_REGISTER(operand));  // else one product would serve every sum
            sums[i] = ByteDot::dot(sums[i], Bytes(operand), operand);
        }
    PRAGMA(GCC unroll 24) for (int i = 0; i < kSums; ++i) total += sums[i];
    seed = total[0];
    return 2.0 * kRounds * kSums * kLanes * 4;
}

}  // namespace integer

constexpr IntegerKernels kKernels = {{integer::scratch, integer::begin, integer::run}, integer::multiply_in_registers};
