// What linear does before and after the product, on plain and on rotated weights.
#pragma once

// A task is one weight tile times one block of rows.
struct LinearTask {
    int64_t block, tile, first_row, rows;

    static constexpr int kMinRows = 32;  // of a block that is cut only to keep more threads busy

    static int64_t blocks(const Args& op) {
        int64_t count = ceil_div(*op.live, op.row_block);
        while (count && count * op.tiles < kTasksPerThread * op.threads && *op.live >= 2 * count * kMinRows) count *= 2;
        return count;
    }

    static int64_t count(const Args& op) { return blocks(op) * op.tiles; }

    LinearTask(const Args& op, int64_t task) : block(0), tile(task), first_row(0), rows(*op.live) {
        if (rows <= kMinRows) return;  // in decode, the divisions would be a good part of a task
        const int64_t count = blocks(op);
        block = task / op.tiles, tile = task % op.tiles;
        first_row = *op.live * block / count, rows = *op.live * (block + 1) / count - first_row;
    }
};

inline float inverse_rms(const float* x, int64_t size, float epsilon) {
    Floats squares[4] = {};
    int64_t i = 0;
    for (; i + 4 * kLanes <= size; i += 4 * kLanes)
        UNROLL for (int j = 0; j < 4; ++j) squares[j] = fma(load(x + i + j * kLanes), load(x + i + j * kLanes), squares[j]);
    for (; i < size; i += kLanes) squares[0] = fma(load_part(x + i, size - i), load_part(x + i, size - i), squares[0]);
    return 1 / std::sqrt(sum_of((squares[0] + squares[1]) + (squares[2] + squares[3])) / size + epsilon);
}

inline void rms_norm(const float* x, const float* gain, int64_t size, float epsilon, float* out) {
    const float norm = inverse_rms(x, size, epsilon);
    for (int64_t i = 0; i < size; i += kLanes)
        store_part(out + i, load_part(x + i, size - i) * norm * load_part(gain + i, size - i), size - i);
}

// Within these limits, 2 to the power is a normal float.
INLINE Floats one_plus_exp2(Floats x) { return 1 + exp2_within(max(unknown(-126), min(unknown(126), x))); }

INLINE Floats silu(Floats x) { return x / one_plus_exp2(x * -kLog2E); }

INLINE Floats tanh_gelu(Floats x) { return x / one_plus_exp2(x * fma(splat(-0.10294324f), x * x, splat(-2.3022082f))); }

// Within 3e-5 of the exact form: the log odds of the normal distribution are close to an odd polynomial.
INLINE Floats gelu(Floats x) {
    const Floats square = min(unknown(49), x * x);
    const Floats slope = fma(fma(splat(1.0142631e-3f), square, splat(-0.10677572f)), square, splat(-2.3011213f));
    return x / one_plus_exp2(x * slope);
}

// Activations were last in another core's cache. Asked for early, their lines travel side by side and during the work.
INLINE void prefetch_row(const float* row, int64_t length) {
    for (int64_t i = 0; i < length; i += 16) prefetch(row + i);
}

constexpr bool is_gated(Epilogue epilogue) { return epilogue == kSwiglu || epilogue == kGeglu; }

INLINE void prefetch_outputs(const Args& op, int64_t tile, int64_t first_row, int64_t rows) {
    const int width = is_gated(op.epilogue) ? kTile / 2 : kTile;
    for (int64_t row = first_row; row < first_row + rows; ++row)
        for (int i = 0; i < width; i += 16) __builtin_prefetch(op.out + row * op.outputs + tile * width + i, 1);
}

// Scales `sums(row, column)`, adds the bias, and applies the epilogue.
template <Epilogue kEpilogue, bool kWhole>
INLINE void epilogue_as(const Args& op, int64_t tile, int64_t first_row, int64_t rows, auto sums) {
    constexpr int kWidth = is_gated(kEpilogue) ? kTile / 2 : kTile;
    Floats scale[kTile / kLanes], bias[kTile / kLanes];
    UNROLL for (int i = 0; i < kTile; i += kLanes) {
        scale[i / kLanes] = load(op.scale + tile * kTile + i);
        bias[i / kLanes] = op.bias ? load(op.bias + tile * kTile + i) : Floats{};
    }
    const int64_t outputs = op.outputs, left = kWhole ? kWidth : outputs - tile * kWidth;
    float* out = op.out + first_row * outputs + tile * kWidth;
    for (int64_t row = 0; row < rows; ++row, out += outputs)
        UNROLL for (int column = 0; column < kWidth; column += kLanes) {
            const auto value = [&](int at) { return fma(sums(row, at), scale[at / kLanes], bias[at / kLanes]); };
            Floats y = value(column);
            if constexpr (kEpilogue == kSwiglu) y = silu(y) * value(column + kWidth);
            if constexpr (kEpilogue == kGeglu) y = tanh_gelu(y) * value(column + kWidth);
            if constexpr (kEpilogue == kGelu) y = gelu(y);
            if constexpr (kEpilogue == kAdd) y += load_part(out + column, left - column);
            store_part(out + column, y, left - column);
        }
}

INLINE void epilogue(const Args& op, int64_t tile, int64_t first_row, int64_t rows, auto sums) {
    const auto run = [&]<bool kWhole>() __attribute__((always_inline)) {
        if (op.epilogue == kSwiglu) epilogue_as<kSwiglu, kWhole>(op, tile, first_row, rows, sums);
        else if (op.epilogue == kAdd) epilogue_as<kAdd, kWhole>(op, tile, first_row, rows, sums);
        else if (op.epilogue == kGelu) epilogue_as<kGelu, kWhole>(op, tile, first_row, rows, sums);
        else if (op.epilogue == kGeglu) epilogue_as<kGeglu, kWhole>(op, tile, first_row, rows, sums);
        else epilogue_as<kStore, kWhole>(op, tile, first_row, rows, sums);
    };
    if (op.outputs % kTile == 0 || tile + 1 < op.tiles) run.template operator()<true>();
    else run.template operator()<false>();
}
