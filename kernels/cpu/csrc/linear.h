// Linear. A task is one weight tile times one block of rows.
//
// In decode the rows fit one pass, which widens the weights in registers as they stream by. In prefill the first pass
// also keeps them, widened, in a panel for the other passes, which meanwhile fetch the next tile.
#pragma once

namespace linear {

struct Pass {
    const float* x;
    int64_t groups, group_stride;
    const uint8_t* tile;
    const uint16_t* group_scale;
    float* panel;  // [strip][step][kStripWidth], or null if there is only one pass
    const uint8_t* prefetch;
    int64_t prefetch_step;  // bytes for each chunk
    alignas(64) float sums[kMaxRows][kTile];
};

template <Format format, bool kFromPanel>
struct Multiply {
    template <int kRows>
    static __attribute__((noinline)) void run(Pass& pass) {
        using Tile = Sums<kRows>;
        constexpr int kChunkBytes = chunk_bytes(format);
        const int64_t strip_stride = pass.groups * kGroupSteps * kStripWidth;
        const int64_t prefetch_step = pass.prefetch_step * Tile::kWidth / kTile;
        const uint8_t* prefetch = pass.prefetch;
        const bool keep = pass.panel;
        for (int column = 0; column < kTile; column += Tile::kWidth) {
            const uint8_t* chunk = pass.tile;
            int64_t kept = column / kStripWidth * strip_stride;
            float* const panel = pass.panel;
            Tile sums;
            sums.clear();
            for (int64_t group = 0; group < pass.groups; ++group) {
                const float* x = pass.x + group * pass.group_stride;
                PRAGMA(GCC unroll 1)
                for (const float* end = x + kGroupSteps; x < end; x += kSteps) {
                    UNROLL for (int line = 0; line < kChunkBytes; line += 64)
                        if (line < prefetch_step) __builtin_prefetch(prefetch + line, 0, PF);
                    UNROLL for (int step = 0; step < kSteps; ++step)
                        UNROLL for (int strip = 0; strip < Tile::kStrips; ++strip) {
                            const int64_t slot = kept + strip * strip_stride + step * kStripWidth;
                            Strip weights;
                            if (kFromPanel) {
                                weights = {load(panel + slot), load(panel + slot + kLanes)};
                            } else {
                                weights = widen<format>(chunk, step, column + strip * kStripWidth);
                                if (keep) store(panel + slot, weights.low), store(panel + slot + kLanes, weights.high);
                            }
                            sums.add(strip, weights, x + step);
                        }
                    chunk += kChunkBytes, kept += kSteps * kStripWidth, prefetch += prefetch_step;
                }
                if (format == kFp6) fold_group(sums, pass, group, column);
            }
            if (format != kFp6) sums.write(pass.sums[0] + column, kTile);
        }
        pass.prefetch = prefetch;
    }

    template <int kRows>
    static INLINE void fold_group(Sums<kRows>& sums, Pass& pass, int64_t group, int column) {
        __builtin_prefetch(pass.group_scale + (group + pass.groups) * kTile);
        UNROLL for (int i = 0; i < 2 * Sums<kRows>::kStrips; ++i) {
            const Floats scale = load_bf16(pass.group_scale + group * kTile + column + i * kLanes);
            UNROLL for (int row = 0; row < kRows; ++row) {
                float* total = pass.sums[row] + column + i * kLanes;
                store(total, fma(sums.lanes[row][i], scale, group ? load(total) : Floats{}));
            }
        }
        sums.clear();
    }
};

// Normalizes a row, if the op has a norm, and writes it as operands.
inline void stage_row(const Args& op, const float* x, const Passes& passes, float* to) {
    const int64_t inputs = op.inputs;
    float inverse_rms = 1;
    if (op.gain) {
        Floats squares[2] = {};
        for (int64_t i = 0; i < inputs; i += kStripWidth)
            UNROLL for (int half = 0; half < 2; ++half) {
                const Floats value = load_part(x + i + half * kLanes, inputs - i - half * kLanes);
                squares[half] = fma(value, value, squares[half]);
            }
        inverse_rms = 1 / std::sqrt(sum_of(squares[0] + squares[1]) / inputs + op.epsilon);
    }
    for (int64_t i = 0; i < passes.groups * kGroup; i += kStripWidth) {
        Floats halves[2];
        UNROLL for (int half = 0; half < 2; ++half) {
            const int64_t at = i + half * kLanes;
            halves[half] = load_part(x + at, inputs - at);
            if (op.gain) halves[half] *= inverse_rms * load_part(op.gain + at, inputs - at);
        }
        stage(to + passes.input_offset(i), halves[0], halves[1]);
    }
}

INLINE Floats silu(Floats x) { return x / (1 + exp2(-max(splat(-126), x * kLog2E))); }

inline void finish(const Args& op, const Pass& pass, int64_t tile, int64_t first_row, int64_t rows) {
    const float unit = op.format == kBf16 ? 1 : code_unit(op.format);
    const int width = op.epilogue == kSwiglu ? kTile / 2 : kTile;
    const int64_t outputs = op.outputs;
    for (int column = 0; column < width; column += kLanes) {
        Floats scale[2], bias[2];  // of this column, and of its up column
        UNROLL for (int half = 0; half < 2; ++half) {
            const int64_t at = tile * kTile + column + half * (kTile - width);
            scale[half] = load(op.scale + at) * unit;
            bias[half] = op.bias ? load(op.bias + at) : Floats{};
        }
        const int64_t first = tile * width + column;
        float* out = op.out + first_row * outputs + first;
        for (int64_t row = 0; row < rows; ++row, out += outputs) {
            Floats y = fma(load(pass.sums[row] + column), scale[0], bias[0]);
            if (op.epilogue == kSwiglu) y = silu(y) * fma(load(pass.sums[row] + column + width), scale[1], bias[1]);
            if (op.epilogue == kAdd) y += load_part(out, outputs - first);
            store_part(out, y, outputs - first);
        }
    }
}

inline int64_t panel_floats(const Args& op) {
    return op.max_rows > kMaxRows ? round_up(op.inputs, kGroup) / kDepth * kTile : 0;
}

inline Scratch scratch(const Args& op) {
    return {4 * (panel_floats(op) + Passes::floats(std::min(op.max_rows, op.row_block), op.inputs))};
}

inline int64_t tasks(const Args& op) { return ceil_div(*op.live, op.row_block) * op.tiles; }

template <Format format>
void run(const Args& op, int64_t task, Worker& worker) {
    const int64_t block = task / op.tiles, tile = task % op.tiles, blocks = ceil_div(*op.live, op.row_block);
    const int64_t first_row = *op.live * block / blocks, rows = *op.live * (block + 1) / blocks - first_row;
    const Passes passes(rows, op.inputs);
    float *panel = reinterpret_cast<float*>(worker.scratch), *staged = panel + panel_floats(op);

    Pass pass;
    pass.groups = passes.groups;
    pass.group_stride = passes.group_stride();
    pass.tile = op.weight + tile * tile_bytes(op);
    pass.group_scale = format == kFp6 ? op.group_scale + tile * passes.groups * kTile : nullptr;
    pass.panel = passes.count > 1 ? panel : nullptr;
    pass.prefetch = pass.tile + (passes.count > 1 ? tile_bytes(op) : op.lookahead);
    pass.prefetch_step = ceil_div(chunk_bytes(format), passes.count);
    for (int line = 0; line < kTile; line += 16) __builtin_prefetch(op.scale + tile * kTile + line);

    if (std::exchange(worker.staged, block) != block) {
        for (int64_t line = 0; line < op.lookahead; line += 64) __builtin_prefetch(pass.tile + line, 0, 2);
        for (int64_t row = 0; row < rows; ++row)
            stage_row(op, op.x + (first_row + row) * op.x_stride, passes, staged + passes.row_offset(row));
    }
    pass.x = staged;
    for (int64_t row = 0; row < rows; row += passes.height, pass.x += passes.groups * pass.group_stride) {
        const int64_t height = std::min(passes.height, rows - row);
        if (row == 0) with_rows<Multiply<format, false>>(height, pass);
        else with_rows<Multiply<format == kFp6 ? kFp6 : kBf16, true>>(height, pass);
        finish(op, pass, tile, first_row + row, height);
    }
}

}  // namespace linear
