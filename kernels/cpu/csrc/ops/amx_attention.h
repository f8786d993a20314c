// Attention's two products on the bf16 KV with AMX. Decode takes them too, so a token's bits are the same in any step.
#pragma once

namespace attention {

struct AmxKv : Bf16Kv {
    static INLINE void prepare(int rows) { amx::configure(rows); }
};

constexpr int kOperandStride = kGroupSteps<Bf16Dot> * sizeof(Operand), kProductBytes = 2 * amx::kRows * amx::kBytes;

// The two halves of the sums work by turns, so that neither waits for its last product.
template <>
void score<AmxKv>(Pass& pass, int64_t) {
    Cursor ahead = pass.values_ahead;
    const auto sum = [&](auto sums, int64_t block) {
        sums.clear();
        for (uint64_t i = 0; i < uint64_t(pass.width); i += 32) {
            ahead.fetch(kProductBytes);
            sums.add(pass.queries + i / kGroup * pass.group_stride + i % kGroup / 2, kOperandStride,
                     pass.keys.list[block] + i * kBlock * 2, 4 * kBlock);
        }
    };
    const amx::Sums<true, 0> even;
    const amx::Sums<true, 1> odd;
    for (int64_t block = 0; block * kBlock < pass.length; block += 2) {
        const bool both = (block + 1) * kBlock < pass.length;
        sum(even, block);
        if (both) sum(odd, block + 1);
        even.write(pass.scores + block * kBlock, 4 * kSpan);
        if (both) odd.write(pass.scores + (block + 1) * kBlock, 4 * kSpan);
    }
    pass.values_ahead = ahead;
}

template <>
void mix<AmxKv>(Pass& pass, int64_t) {
    Cursor ahead = pass.keys_ahead;
    const auto add = [&](auto sums, uint64_t token, int64_t column) {
        const Operand* x = pass.weights + token / kGroup * kMaxRows * kGroupSteps<Bf16Dot> + token % kGroup / 2;
        const uint8_t* values = pass.values.list[token / kBlock] + 4 * column;
        const int64_t tokens = pass.length - token, pitch = 4 * pass.width;
        ahead.fetch(kProductBytes);
        if (tokens >= kBlock) return sums.add(x, kOperandStride, values, pitch);
        alignas(64) uint8_t tail[kBlock / 2 * kTailPitch];
        for (int pair = 0; pair < kBlock / 2; pair += 4)
            copy_tail(values + pair * pitch, pitch, tokens - 2 * pair, kTile, tail + pair * kTailPitch);
        sums.add(x, kOperandStride, tail, kTailPitch);
    };
    const amx::Sums<true, 0> even;
    const amx::Sums<true, 1> odd;
    for (int64_t column = 0; column < pass.width; column += 2 * kTile) {
        const bool both = column + kTile < pass.width;
        even.clear(), odd.clear();
        for (int64_t token = 0; token < pass.length; token += kBlock) {
            add(even, token, column);
            if (both) add(odd, token, column + kTile);
        }
        even.write(pass.results + column, 4 * pass.result_stride);
        if (both) odd.write(pass.results + column + kTile, 4 * pass.result_stride);
    }
    pass.keys_ahead = ahead;
}

}  // namespace attention

void run_with_amx(const Args& op, int64_t task, Worker& worker) {
    (op.kind == kAttention && op.kv_bits == 16 ? attention::run<attention::AmxKv> : run)(op, task, worker);
}

constexpr FloatKernels kAmxKernels = {{scratch, begin, run_with_amx}, find_format, read};
