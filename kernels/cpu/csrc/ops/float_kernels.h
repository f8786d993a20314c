// Every op but those of integer_kernels.h, written once. Each float layer includes this after vector.h, strip.h and:
//
//   kMaxRows           rows whose sums fit in registers
//   fma                a * b + c
//   Bf16Dot, E4m3Dot   the dot products for those formats. Each has, as FloatDot does:
//     Vector           the type of its weights and sums
//     kDepth           inputs in one operand
//     dot              sum + weights . broadcast(*x)
//     pack            two vectors of activations to operands
//     totals           sums to floats, in the order of their outputs
//   widen_pairs        pairs of bf16 to weights; at a depth of 1, the first or the second of each pair
//   widen_e4m3         pairs of codes likewise, in units of kE4m3Scale
#pragma once

#include "../formats/formats.h"
#include "prefetch.h"
#include "product.h"

#include "float_span.h"
#include "quantize_head.h"
#include "linear.h"
#include "low_rank.h"
#include "rows.h"
#include "sample.h"
#include "top_logprobs.h"

#include "conv.h"
#include "delta_rule.h"

Scratch scratch(const Args& op) {
    switch (op.kind) {
        case kLinear: return linear::scratch(op);
        case kAttention: return attention::scratch<attention::FloatSpan<>>(op);
        case kRopeStore: return rows::rope_scratch(op);
        case kSample:
        case kTopLogprobs: return sample::scratch(op);
        case kLowRank: return low_rank::scratch(op);
        case kConv: return conv::scratch(op);
        case kDeltaRule: return delta::scratch(op);
        default: return {};
    }
}

int64_t begin(const Args& op, int64_t round, uint8_t* shared) {
    if (round) return 0;
    switch (op.kind) {
        case kLinear: return LinearTask::count(op);
        case kAttention: return attention::begin(op, shared);
        case kProcessLogits:
        case kSample:
        case kTopLogprobs: return *op.live;
        case kLowRank: return low_rank::begin(op, shared);
        case kConv: return *op.live * conv::strips(op);
        case kDeltaRule: return *op.live * op.heads;
        default: return rows::tasks(op);
    }
}

void run(const Args& op, int64_t task, Worker& worker) {
    switch (op.kind) {
        case kEmbed: return rows::run<rows::embed>(op, task, worker);
        case kGather: return rows::run<rows::gather>(op, task, worker);
        case kAddRows: return rows::run<rows::add_rows>(op, task, worker);
        case kLayerNorm: return rows::run<rows::layer_norm>(op, task, worker);
        case kGate: return rows::run<rows::gate>(op, task, worker);
        case kSigmoidGate: return rows::run<rows::sigmoid_gate>(op, task, worker);
        case kAddNorm: return rows::run<rows::add_norm>(op, task, worker);
        case kConv: return conv::run(op, task, worker);
        case kDeltaRule: return delta::run(op, task, worker);
        case kLowRank: return low_rank::run(op, task, worker);
        case kRopeStore: return rows::run<rows::rope_store>(op, task, worker);
        case kAttention: return attention::run<attention::FloatSpan<>>(op, task, worker);
        case kProcessLogits: return process::run(op, task);
        case kSample: return sample::run(op, task, worker);
        case kTopLogprobs: return logprobs::run(op, task, worker);
        case kLinear:
            for_formats([&]<class Format>(Format, int number) {
                if (number == op.format) linear::run<Format>(op, task, worker);
            });
            break;
        case kRoughHead: break;  // its head is rotated
    }
}

// The ceiling that benchmarks hold decode to.
void read(const uint8_t* memory, int64_t bytes, bool spread) {
    const Prefetch fetch(spread);
    Words seen = {};
    for (int64_t line = 0; line < bytes; line += 64) {
        fetch(memory + line + 4096);
        UNROLL for (int i = 0; i < 64; i += sizeof seen) seen |= load<Words>(memory + line + i);
    }
    [[maybe_unused]] volatile float sink = sum_of(Floats(seen));
}

constexpr FloatKernels kKernels = {{scratch, begin, run}, find_format, read};
