// What linear does before and after the product, on plain and on rotated weights.
#pragma once

// A task is one weight tile times one block of rows.
struct LinearTask {
    int64_t block, tile, first_row, rows;

    static constexpr int kLeastRows = 32;  // of a block that is cut only to keep more threads busy

    static int64_t blocks(const Args& op) {
        int64_t count = ceil_div(*op.live, op.row_block);
        while (count && count * op.tiles < kTasksPerThread * op.threads && *op.live >= 2 * count * kLeastRows) count *= 2;
        return count;
    }

    static int64_t count(const Args& op) { return blocks(op) * op.tiles; }

    LinearTask(const Args& op, int64_t task) : block(0), tile(task), first_row(0), rows(*op.live) {
        if (rows <= kLeastRows) return;  // in decode, the divisions would be a good part of a task
        const int64_t count = blocks(op);
        block = task / op.tiles, tile = task % op.tiles;
        first_row = *op.live * block / count, rows = *op.live * (block + 1) / count - first_row;
    }
};

inline float inverse_rms(const float* x, int64_t size, float epsilon) {
    Floats squares[2] = {};
    for (int64_t i = 0; i < size; i += 2 * kLanes)
        UNROLL for (int half = 0; half < 2; ++half) {
            const Floats value = load_part(x + i + half * kLanes, size - i - half * kLanes);
            squares[half] = fma(value, value, squares[half]);
        }
    return 1 / std::sqrt(sum_of(squares[0] + squares[1]) / size + epsilon);
}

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

// Scales `sums(row, column)`, adds the bias, and applies the epilogue.
template <class Sums>
INLINE void finish(const Args& op, int64_t tile, int64_t first_row, int64_t rows, Sums sums) {
    const int width = op.epilogue == kSwiglu ? kTile / 2 : kTile;
    const int64_t outputs = op.outputs;
    for (int column = 0; column < width; column += kLanes) {
        Floats scale[2], bias[2];  // of this column, and of its up column
        UNROLL for (int half = 0; half < 2; ++half) {
            const int64_t at = tile * kTile + column + half * (kTile - width);
            scale[half] = load(op.scale + at);
            bias[half] = op.bias ? load(op.bias + at) : Floats{};
        }
        const int64_t first = tile * width + column;
        float* out = op.out + first_row * outputs + first;
        for (int64_t row = 0; row < rows; ++row, out += outputs) {
            Floats y = fma(sums(row, column), scale[0], bias[0]);
            if (op.epilogue == kSwiglu) y = silu(y) * fma(sums(row, column + width), scale[1], bias[1]);
            if (op.epilogue == kAdd) y += load_part(out, outputs - first);
            store_part(out, y, outputs - first);
        }
    }
}
