// Linear on plain weights.
//
// In decode the rows fit one pass, which widens the weights in registers as they stream by. In prefill the first pass
// also keeps them, widened, in a panel for the other passes, which meanwhile fetch the next tile.
#pragma once

#include "epilogue.h"
#include "pack.h"

namespace linear {

struct Pass {
    const Operand* x;
    const float* scales;  // [row][scale group]
    int64_t groups, group_stride, scale_groups;
    const uint8_t* tile;
    Operand* panel;  // [strip][step][kStripWidth]
    const uint8_t* ahead;
    int64_t ahead_step;  // bytes for each chunk
    bool spread;
    alignas(64) float sums[kMaxRows][kTile];
};

enum Source { kStream, kFillPanel, kPanel };

template <class Format, Source source>
struct Multiply {
    using Dot = typename Format::Dot;
    using Vector = typename Dot::Vector;
    static constexpr int kChunkBytes = Format::kChunkBytes;
    // How many groups are summed in registers before a scale is due.
    static constexpr int64_t kFoldGroups = kIntegers<Dot> ? kScaleGroup / kGroup : INT32_MAX;

    template <int kRows>
    static NOINLINE void run(Pass& pass) {
        using Tile = Sums<Dot, kRows>;
        const int64_t strip_stride = pass.groups * kGroupSteps<Dot> * kStripWidth;
        const int64_t ahead_step = (source == kStream ? kChunkBytes : pass.ahead_step) * Tile::kWidth / kTile;
        const uint8_t* ahead = pass.ahead;
        const Prefetch fetch(pass.spread);
        for (int column = 0; column < kTile; column += Tile::kWidth) {
            const uint8_t* chunk = pass.tile;
            Operand* kept = pass.panel + column / kStripWidth * strip_stride;
            for (int64_t first = 0; first < pass.groups; first += kFoldGroups) {
                Tile sums;
                sums.clear();
                const int64_t last = std::min(pass.groups, first + kFoldGroups);
                for (int64_t group = first; group < last; ++group) {
                    const Operand* x = pass.x + group * pass.group_stride;
                    PRAGMA(GCC unroll 1)
                    for (const Operand* end = x + kGroupSteps<Dot>; x < end; x += kSteps<Dot>) {
                        UNROLL for (int line = 0; line < kChunkBytes * Tile::kWidth / kTile; line += 64)
                            if (!line || line < ahead_step) fetch(ahead + line);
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
    static INLINE void add_chunk(Tile& sums, const uint8_t* chunk, int column, Operand* kept, int64_t stride,
                                 const Operand* x) {
        UNROLL for (int step = 0; step < kSteps<Dot>; ++step)
            UNROLL for (int strip = 0; strip < Tile::kStrips; ++strip) {
                Operand* at = kept + strip * stride + step * kStripWidth;
                const auto weights = source == kPanel ? StripOf<Vector>{load<Vector>(at), load<Vector>(at + kLanes)}
                                                      : Format::widen(chunk, step, column + strip * kStripWidth);
                if (source == kFillPanel) store(at, weights.low), store(at + kLanes, weights.high);
                sums.add(strip, weights, x + step);
            }
    }

    // Scales the sums that began at this group, and adds them to the pass's.
    template <int kRows>
    static INLINE void fold(const Sums<Dot, kRows>& sums, Pass& pass, int64_t group, int column) {
        const float* scales = pass.scales + group / (kScaleGroup / kGroup);
        UNROLL for (int row = 0; row < kRows; ++row)
            UNROLL for (int i = 0; i < Sums<Dot, kRows>::kVectors; i += 2) {
                const Strip part = Dot::totals({sums.lanes[row][i], sums.lanes[row][i + 1]});
                UNROLL for (int half = 0; half < 2; ++half) {
                    const Floats scale = splat(kIntegers<Dot> ? scales[row * pass.scale_groups] : 1);
                    float* total = pass.sums[row] + column + (i + half) * kLanes;
                    store(total, fma(half ? part.high : part.low, scale, group ? load(total) : Floats{}));
                }
            }
    }
};

// A thread's scratch is a panel, a block's operands, and their scales.
template <class Dot>
struct ScratchOffsets {
    int64_t operands, scales, end;

    explicit ScratchOffsets(const Args& op) {
        const int64_t rows = std::min(op.max_rows, op.row_block);
        operands = rows > kMaxRows ? round_up(op.inputs, kGroup) / Dot::kDepth * kTile : 0;
        scales = operands + Passes<Dot>::operands(rows, op.inputs);
        end = scales + rows * ceil_div(op.inputs, kScaleGroup);
    }
};

inline Scratch scratch(const Args& op) {
    Scratch size;
    for_formats([&]<class Format>(Format, int number) {
        if (number == op.format) size.each = 4 * ScratchOffsets<typename Format::Dot>(op).end;
    });
    return size;
}

template <class Format>
void run(const Args& op, int64_t task, Worker& worker) {
    using Dot = typename Format::Dot;
    const auto [block, tile, first_row, rows] = LinearTask(op, task);
    const Passes<Dot> passes(rows, op.inputs);
    const ScratchOffsets<Dot> offsets(op);
    Operand *panel = reinterpret_cast<Operand*>(worker.scratch), *operands = panel + offsets.operands;
    float* scales = reinterpret_cast<float*>(panel + offsets.scales);

    Pass pass;
    pass.spread = op.spread;
    pass.groups = passes.groups;
    pass.group_stride = passes.group_stride();
    pass.scale_groups = ceil_div(op.inputs, kScaleGroup);
    pass.tile = op.weight + tile * op.tile_bytes;
    pass.panel = panel;
    const bool in_order = passes.count == 1 && vectors_for(rows) * kLanes == kTile;  // else it sweeps a tile repeatedly
    pass.ahead = pass.tile + (in_order ? op.lookahead : op.tile_bytes);
    pass.ahead_step = ceil_div(Format::kChunkBytes, passes.count);
    for (int line = 0; line < kTile; line += 16) __builtin_prefetch(op.scale + tile * kTile + line);

    if (std::exchange(worker.packed, block) != block) {
        const float* x = op.x + first_row * op.x_stride;
        prefetch_row(x, op.inputs);
        if (op.gain) prefetch_row(op.gain, op.inputs);
        for (int64_t line = 0; line < op.lookahead; line += 64) prefetch(pass.tile + line);
        for (int64_t row = 0; row < rows; ++row, x += op.x_stride) {
            if (row + 1 < rows) prefetch_row(x + op.x_stride, op.inputs);
            pack_row(op, x, passes, operands + passes.row_offset(row), scales + row * pass.scale_groups);
        }
    }
    for (int64_t row = 0; row < rows; row += passes.height) {
        const int64_t height = std::min(passes.height, rows - row);
        prefetch_outputs(op, tile, first_row + row, height);
        pass.x = operands + passes.row_offset(row), pass.scales = scales + row * pass.scale_groups;
        if (row) with_rows<Multiply<Format, kPanel>>(height, pass);
        else if (passes.count > 1) with_rows<Multiply<Format, kFillPanel>>(height, pass);
        else with_rows<Multiply<Format, kStream>>(height, pass);
        const auto sums = [&](int64_t row, int column) { return load(pass.sums[row] + column) * Format::kScale; };
        epilogue(op, tile, first_row + row, height, sums);
    }
}

}  // namespace linear
