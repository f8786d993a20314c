// Attention's two products on the int8 KV with AMX.
#pragma once

namespace attention {

// A product is one chunk deep, since a block's values are no deeper.
struct AmxIntegerProducts {
    using Codes = TwoByteCodes;
    static constexpr int kProductBytes = kChunk * kTile;
    static constexpr amx::Sums<amx::kSigned, 0> kFirst = {};
    static constexpr amx::Sums<amx::kSigned, 1> kSecond = {};

    static INLINE void prepare(int rows) { amx::configure(rows, kChunk); }

    // Two blocks by turns, so that neither waits for its last product.
    static void qk(Pass& pass, IntegerBuffers& in) {
        const auto sum = [&](auto sums, int64_t block) {
            sums.clear(), pass.values.fetch_scales(block);
            for (int64_t chunk = 0; chunk < in.width / kChunk; ++chunk) {
                pass.ahead.fetch(kProductBytes);
                sums.add(in.queries + chunk * in.chunk_stride, sizeof(QueryChunk),
                         pass.keys.list[block] + chunk * kProductBytes, 4 * kBlock);
            }
        };
        for (int64_t block = 0; block * kBlock < pass.length; block += 2) {
            const bool both = (block + 1) * kBlock < pass.length;
            sum(kFirst, block);
            if (both) sum(kSecond, block + 1);
            kFirst.write(in.scores[0] + block * kBlock, sizeof in.scores[0]);
            if (both) kSecond.write(in.scores[0] + (block + 1) * kBlock, sizeof in.scores[0]);
        }
    }

    // The weights' high and low bytes share each load of the values.
    static void pv(Pass& pass, IntegerBuffers& in) {
        for (int64_t column = 0; column < in.width; column += kTile) {
            kFirst.clear(), kSecond.clear();
            for (int64_t block = 0; block * kBlock < pass.length; ++block) {
                const WeightChunk* x = in.weights[block];
                pass.ahead.fetch(kProductBytes);
                kFirst.add(x->steps, sizeof *x, pass.values.list[block] + 4 * column, 4 * in.width);
                kSecond.add(x->rest, sizeof *x);
            }
            alignas(64) uint32_t high[kMaxRows][kTile], low[kMaxRows][kTile];
            kFirst.write(high, sizeof *high), kSecond.write(low, sizeof *low);
            for (int64_t row = 0; row < pass.rows; ++row)
                UNROLL for (int i = 0; i < kTile; i += kLanes) {
                    const Ints sums = Ints((load<Words>(high[row] + i) << 8) + load<Words>(low[row] + i));
                    store(pass.results + row * in.result_stride + column + i,
                          to_floats(sums) * (1 / Codes::kLargest));
                }
        }
    }
};

}  // namespace attention
