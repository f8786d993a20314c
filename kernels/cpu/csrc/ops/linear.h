// Linear. A task is one weight tile times one block of rows.
//
// In decode the rows fit one pass, which widens the weights in registers as they stream by. In prefill the first pass
// also keeps them, widened, in a panel for the other passes, which meanwhile fetch the next tile.
#pragma once

#include "staging.h"

namespace linear {

template <Format format>
using DotOf = std::conditional_t<format == kBf16, RealDot, CodeDot>;

struct Pass {
    const float *x, *units;  // units are [row][stretch]
    int64_t groups, group_stride, stretches;
    const uint8_t* tile;
    const uint16_t* group_scale;
    float* panel;  // [strip][step][kStripWidth]
    const uint8_t* ahead;
    int64_t ahead_step;  // bytes for each chunk
    alignas(64) float sums[kMaxRows][kTile];
};

enum Source { kStream, kFillPanel, kPanel };

template <Format format, Source source>
struct Multiply {
    using Dot = DotOf<format>;
    static constexpr int kChunkBytes = chunk_bytes(format);
    // How many groups are summed in registers before a scale is due.
    static constexpr int64_t kFoldGroups = format == kFp6 ? 1 : Dot::kIntegers ? kStretch / kGroup : INT32_MAX;

    template <int kRows>
    static __attribute__((noinline)) void run(Pass& pass) {
        using Tile = Sums<Dot, kRows>;
        const int64_t strip_stride = pass.groups * kGroupSteps<Dot> * kStripWidth;
        const int64_t ahead_step = (source == kStream ? kChunkBytes : pass.ahead_step) * Tile::kWidth / kTile;
        const uint8_t* ahead = pass.ahead;
        for (int column = 0; column < kTile; column += Tile::kWidth) {
            const uint8_t* chunk = pass.tile;
            float* kept = pass.panel + column / kStripWidth * strip_stride;
            for (int64_t first = 0; first < pass.groups; first += kFoldGroups) {
                Tile sums;
                sums.clear();
                const int64_t last = std::min(pass.groups, first + kFoldGroups);
                for (int64_t group = first; group < last; ++group) {
                    const float* x = pass.x + group * pass.group_stride;
                    PRAGMA(GCC unroll 1)
                    for (const float* end = x + kGroupSteps<Dot>; x < end; x += kSteps<Dot>) {
                        UNROLL for (int line = 0; line < kChunkBytes * Tile::kWidth / kTile; line += 64)
                            if (!line || line < ahead_step) prefetch(ahead + line);
                        add_chunk(sums, chunk, column, kept, strip_stride, x);
                        chunk += kChunkBytes, kept += kSteps<Dot> * kStripWidth, ahead += ahead_step;
                    }
                }
                fold(sums, pass, first, column);
            }
        }
        pass.ahead = ahead;
    }

    template <class Tile>
    static INLINE void add_chunk(Tile& sums, const uint8_t* chunk, int column, float* kept, int64_t stride,
                                 const float* x) {
        UNROLL for (int step = 0; step < kSteps<Dot>; ++step)
            UNROLL for (int strip = 0; strip < Tile::kStrips; ++strip) {
                float* slot = kept + strip * stride + step * kStripWidth;
                const Strip weights = source == kPanel ? Strip{load(slot), load(slot + kLanes)}
                                                       : widen<format>(chunk, step, column + strip * kStripWidth);
                if (source == kFillPanel) store(slot, weights.low), store(slot + kLanes, weights.high);
                sums.add(strip, weights, x + step);
            }
    }

    // Scales the sums that began at this group, and adds them to the pass's.
    template <int kRows>
    static INLINE void fold(const Sums<Dot, kRows>& sums, Pass& pass, int64_t group, int column) {
        const uint16_t* group_scale = format == kFp6 ? pass.group_scale + group * kTile + column : nullptr;
        if (format == kFp6) __builtin_prefetch(group_scale + pass.groups * kTile);
        const float* units = pass.units + group / (kStretch / kGroup);
        UNROLL for (int row = 0; row < kRows; ++row)
            UNROLL for (int i = 0; i < 2 * Sums<Dot, kRows>::kStrips; i += 2) {
                const Strip part = Dot::totals({sums.lanes[row][i], sums.lanes[row][i + 1]});
                UNROLL for (int half = 0; half < 2; ++half) {
                    Floats scale = splat(Dot::kIntegers ? units[row * pass.stretches] : 1);
                    if (format == kFp6) scale *= load_bf16(group_scale + (i + half) * kLanes);
                    float* total = pass.sums[row] + column + (i + half) * kLanes;
                    store(total, fma(half ? part.high : part.low, scale, group ? load(total) : Floats{}));
                }
            }
    }
};

INLINE Floats silu(Floats x) { return x / (1 + exp2(-max(splat(-126), x * kLog2E))); }

// Activations were last in another core's cache. Asked for early, their lines travel side by side and during the work.
INLINE void prefetch_row(const float* row, int64_t length) {
    for (int64_t i = 0; i < length; i += 16) prefetch(row + i);
}

INLINE void claim_outputs(const Args& op, int64_t tile, int64_t first_row, int64_t rows) {
    const int width = op.epilogue == kSwiglu ? kTile / 2 : kTile;
    for (int64_t row = first_row; row < first_row + rows; ++row)
        for (int i = 0; i < width; i += 16) __builtin_prefetch(op.out + row * op.outputs + tile * width + i, 1);
}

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

// A thread's scratch is a panel, a block's operands, and their units.
template <class Dot>
struct Floorplan {
    int64_t operands, units, floats;

    explicit Floorplan(const Args& op) {
        const int64_t rows = std::min(op.max_rows, op.row_block);
        operands = rows > kMaxRows ? round_up(op.inputs, kGroup) / Dot::kDepth * kTile : 0;
        units = operands + Passes<Dot>::floats(rows, op.inputs);
        floats = units + rows * ceil_div(op.inputs, kStretch);
    }
};

inline Scratch scratch(const Args& op) {
    return {4 * (op.format == kBf16 ? Floorplan<RealDot>(op).floats : Floorplan<CodeDot>(op).floats)};
}

inline int64_t tasks(const Args& op) { return ceil_div(*op.live, op.row_block) * op.tiles; }

template <Format format>
void run(const Args& op, int64_t task, Worker& worker) {
    using Dot = DotOf<format>;
    const int64_t block = task / op.tiles, tile = task % op.tiles, blocks = ceil_div(*op.live, op.row_block);
    const int64_t first_row = *op.live * block / blocks, rows = *op.live * (block + 1) / blocks - first_row;
    const Passes<Dot> passes(rows, op.inputs);
    const Floorplan<Dot> floorplan(op);
    float* panel = reinterpret_cast<float*>(worker.scratch);
    float *operands = panel + floorplan.operands, *units = panel + floorplan.units;

    Pass pass;
    pass.groups = passes.groups;
    pass.group_stride = passes.group_stride();
    pass.stretches = ceil_div(op.inputs, kStretch);
    pass.tile = op.weight + tile * tile_bytes(op);
    pass.group_scale = format == kFp6 ? op.group_scale + tile * passes.groups * kTile : nullptr;
    pass.panel = panel;
    const bool in_order = passes.count == 1 && strips(rows) * kStripWidth == kTile;  // else it sweeps a tile repeatedly
    pass.ahead = pass.tile + (in_order ? op.lookahead : tile_bytes(op));
    pass.ahead_step = ceil_div(chunk_bytes(format), passes.count);
    for (int line = 0; line < kTile; line += 16) __builtin_prefetch(op.scale + tile * kTile + line);

    if (std::exchange(worker.staged, block) != block) {
        const float* x = op.x + first_row * op.x_stride;
        prefetch_row(x, op.inputs);
        if (op.gain) prefetch_row(op.gain, op.inputs);
        for (int64_t line = 0; line < op.lookahead; line += 64) prefetch(pass.tile + line);
        for (int64_t row = 0; row < rows; ++row, x += op.x_stride) {
            if (row + 1 < rows) prefetch_row(x + op.x_stride, op.inputs);
            stage_row(op, x, passes, operands + passes.row_offset(row), units + row * pass.stretches);
        }
    }
    for (int64_t row = 0; row < rows; row += passes.height) {
        const int64_t height = std::min(passes.height, rows - row);
        claim_outputs(op, tile, first_row + row, height);
        pass.x = operands + passes.row_offset(row), pass.units = units + row * pass.stretches;
        if (row) with_rows<Multiply<format == kInt8 ? kFp8 : format, kPanel>>(height, pass);  // their panels are alike
        else if (passes.count > 1) with_rows<Multiply<format, kFillPanel>>(height, pass);
        else with_rows<Multiply<format, kStream>>(height, pass);
        finish(op, pass, tile, first_row + row, height);
    }
}

}  // namespace linear
