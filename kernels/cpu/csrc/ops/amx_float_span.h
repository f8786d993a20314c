// Attention's two products on the bf16 KV with AMX. Decode takes them too, so a token's bits are the same in any step.
#pragma once

namespace attention {

// The two halves of the sums work by turns, so that neither waits for its last product.
struct AmxFloatProducts {
    static constexpr int kOperandStride = kGroupSteps<Bf16Dot> * sizeof(Operand);
    static constexpr int kProductBytes = 2 * amx::kRows * amx::kBytes;
    static constexpr amx::Sums<amx::kBf16, 0> kEven = {};
    static constexpr amx::Sums<amx::kBf16, 1> kOdd = {};

    static INLINE void prepare(int rows) { amx::configure(rows); }

    static void qk(Pass& pass, const FloatBuffers& in) {
        KvPrefetch ahead = pass.ahead;
        const auto sum = [&](auto sums, int64_t block) {
            sums.clear();
            for (uint64_t i = 0; i < uint64_t(in.width); i += 32) {
                ahead.fetch(kProductBytes);
                sums.add(in.queries + i / kGroup * in.group_stride + i % kGroup / 2, kOperandStride,
                         pass.keys.list[block] + i * kBlock * 2, 4 * kBlock);
            }
        };
        for (int64_t block = 0; block * kBlock < pass.length; block += 2) {
            const bool both = (block + 1) * kBlock < pass.length;
            sum(kEven, block);
            if (both) sum(kOdd, block + 1);
            kEven.write(in.scores + block * kBlock, 4 * kSpan);
            if (both) kOdd.write(in.scores + (block + 1) * kBlock, 4 * kSpan);
        }
        pass.ahead = ahead;
    }

    static void pv(Pass& pass, const FloatBuffers& in) {
        KvPrefetch ahead = pass.ahead;
        const auto add = [&](auto sums, uint64_t token, int64_t column) {
            const Operand* x = in.weights + weight_offset(token);
            const uint8_t* values = pass.values.list[token / kBlock] + 4 * column;
            const int64_t tokens = pass.length - token, pitch = 4 * in.width;
            ahead.fetch(kProductBytes);
            if (tokens >= kBlock) return sums.add(x, kOperandStride, values, pitch);
            alignas(64) uint8_t tail[kBlock / 2 * kTailPitch];
            for (int pair = 0; pair < kBlock / 2; pair += 4)
                copy_tail(values + pair * pitch, pitch, tokens - 2 * pair, kTile, tail + pair * kTailPitch);
            sums.add(x, kOperandStride, tail, kTailPitch);
        };
        for (int64_t column = 0; column < in.width; column += 2 * kTile) {
            const bool both = column + kTile < in.width;
            kEven.clear(), kOdd.clear();
            for (int64_t token = 0; token < pass.length; token += kBlock) {
                add(kEven, token, column);
                if (both) add(kOdd, token, column + kTile);
            }
            kEven.write(pass.results + column, 4 * in.result_stride);
            if (both) kOdd.write(pass.results + column + kTile, 4 * in.result_stride);
        }
        pass.ahead = ahead;
    }
};

}  // namespace attention

void run_with_amx(const Args& op, int64_t task, Worker& worker) {
    using Span = attention::FloatSpan<attention::AmxFloatProducts>;
    (op.kind == kAttention ? attention::run<Span> : run)(op, task, worker);
}

constexpr FloatKernels kAmxKernels = {{scratch, begin, run_with_amx}, find_format, read};
