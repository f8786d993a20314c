// The ops that take one row at a time: look-ups, norms, gates, and RoPE with the KV store.
#pragma once

namespace rows {

inline int64_t task_rows(const Args& op) { return std::clamp<int64_t>(*op.live / op.threads, 2, 8); }

// The table is in bf16 tiles, so a token's values are a column of its tile.
inline void embed(const Args& op, int64_t row, Worker&) {
    const int64_t token = op.index[row], column = token % kTile;
    const uint8_t* tile = op.weight + token / kTile * op.tile_bytes;
    float* out = op.out + row * op.outputs;
    for (int64_t i = 0; i < op.outputs; ++i) {
        const int64_t at = (i / 2 * kTile + column) * 2 + i % 2;
        out[i] = std::bit_cast<float>(uint32_t(load<uint16_t>(tile + 2 * at)) << 16);
    }
}

inline void gather(const Args& op, int64_t row, Worker&) {
    std::memcpy(op.out + row * op.outputs, op.x + op.index[row] * op.x_stride, 4 * op.outputs);
}

inline void add_rows(const Args& op, int64_t row, Worker&) {
    const float* added = op.x + op.index[row] * op.x_stride;
    float* out = op.out + row * op.outputs;
    for (int64_t i = 0, size = op.outputs; i < size; i += kLanes)
        store_part(out + i, load_part(out + i, size - i) + load_part(added + i, size - i), size - i);
}

inline void layer_norm(const Args& op, int64_t row, Worker&) {
    const int64_t size = op.outputs;
    const float *source = op.x + row * op.x_stride, *gain = op.gain, *bias = op.bias;
    float* x = op.out + row * size;
    if (row + 1 < *op.live) prefetch_row(source + op.x_stride, size);
    Floats total = {};
    for (int64_t i = 0; i < size; i += kLanes) total += load_part(source + i, size - i);
    const float mean = sum_of(total) / size;
    for (int64_t i = 0; i < size; i += kLanes) store_part(x + i, load_part(source + i, size - i) - mean, size - i);
    const float norm = inverse_rms(x, size, op.epsilon);
    for (int64_t i = 0; i < size; i += kLanes) {
        const int64_t left = size - i;
        store_part(x + i, fma(load_part(x + i, left) * norm, load_part(gain + i, left), load_part(bias + i, left)), left);
    }
}

// The same arithmetic as linear's epilogue, so a row has the same bits by either.
inline void gate(const Args& op, int64_t row, Worker&) {
    constexpr int kRun = kTile / 2;
    const float* x = op.x + row * op.x_stride;
    for (int64_t i = 0; i < op.outputs; i += kLanes) {
        const float* gates = x + i / kRun * kTile + i % kRun;
        const Floats opened = op.epilogue == kGeglu ? tanh_gelu(load(gates)) : silu(load(gates));
        store_part(op.out + row * op.outputs + i, opened * load(gates + kRun), op.outputs - i);
    }
}

inline void sigmoid_gate(const Args& op, int64_t row, Worker&) {
    const float* gates = op.x + row * op.x_stride;
    float* out = op.out + row * op.outputs;
    for (int64_t i = 0, size = op.outputs; i < size; i += kLanes) {
        const Floats divisor = one_plus_exp2(load_part(gates + i, size - i) * -kLog2E);
        store_part(out + i, load_part(out + i, size - i) / divisor, size - i);
    }
}

inline void add_norm(const Args& op, int64_t row, Worker&) {
    const int64_t size = op.outputs;
    const float *x = op.x + row * op.x_stride, *gain = op.gain;
    float* out = op.out + row * size;
    prefetch_row(out, size);
    if (row + 1 < *op.live) prefetch_row(x + op.x_stride, size);
    const float norm = inverse_rms(x, size, op.epsilon);
    for (int64_t i = 0; i < size; i += kLanes) {
        const int64_t left = size - i;
        store_part(out + i, fma(load_part(x + i, left) * norm, load_part(gain + i, left), load_part(out + i, left)), left);
    }
}

inline void rope(float* head, const float* cosines, int64_t half) {
    for (int64_t i = 0; i < half; i += kLanes) {
        const Floats low = load_part(head + i, half - i), high = load_part(head + half + i, half - i);
        const Floats cosine = load_part(cosines + i, half - i), sine = load_part(cosines + half + i, half - i);
        store_part(head + i, low * cosine - high * sine, half - i);
        store_part(head + half + i, high * cosine + low * sine, half - i);
    }
}

inline void store_bf16(const Args& op, const float* key, const float* value, int64_t base, int64_t token) {
    const int64_t size = op.head_dim;
    uint16_t* keys = reinterpret_cast<uint16_t*>(op.keys + base) + 2 * token;
    uint16_t* values = reinterpret_cast<uint16_t*>(op.values + base) + token / 2 * 2 * padded_head_dim(op) + token % 2;
    for (int64_t i = 0; i < size; i += kLanes) {
        uint32_t key_bits[kLanes], value_bits[kLanes];
        store(key_bits, to_bf16(load_part(key + i, size - i)));
        store(value_bits, to_bf16(load_part(value + i, size - i)));
        UNROLL for (int lane = 0; lane < kLanes; lane += 2)
            store(keys + (i + lane) * kBlock, key_bits[lane] | key_bits[lane + 1] << 16);
        UNROLL for (int lane = 0; lane < kLanes; ++lane) values[2 * (i + lane)] = value_bits[lane];
    }
}

// A key is multiplied as a rotated weight is, so it keeps to the same limits. Its length leaves room for rounding.
constexpr CodeLimits kKeyLimits = {120, INFINITY, 188}, kValueLimits = {120, INFINITY, INFINITY};

inline void store_int8(const Args& op, const float* key, const float* value, int64_t head, int64_t base, int64_t token,
                       float* buffer) {
    const int64_t size = op.head_dim, width = padded_head_dim(op);
    float* scales = reinterpret_cast<float*>(op.values + base + kBlock * width) + token;
    const float* rotated = rotate_head(op, buffer, [&](int64_t i) {
        return (load_part(key + i, size - i) - load(op.centre + head * width + i)) / load(op.balance + head * width + i);
    });
    const float key_scale = scales[0] = head_scale(rotated, width, kKeyLimits);
    uint8_t* keys = op.keys + base + 4 * token;
    for (int64_t i = 0; i < width; i += kLanes) {
        Words steps = (Words(to_ints(load(rotated + i) / key_scale)) & 255) << Words(lane_numbers() % 4 * 8);
        steps = add_lanes<4>(steps);
        UNROLL for (int lane = 0; lane < kLanes; lane += 4) store(keys + (i + lane) * kBlock, steps[lane]);
    }

    for (int64_t i = 0; i < width; i += kLanes) store(buffer + i, load_part(value + i, size - i));
    const float value_scale = scales[kBlock] = head_scale(buffer, width, kValueLimits);
    uint8_t* values = op.values + base + token / 4 * 4 * width + token % 4;
    for (int64_t i = 0; i < width; i += kLanes) {
        const Ints codes = to_ints(load(buffer + i) / value_scale);
        UNROLL for (int lane = 0; lane < kLanes; ++lane) values[4 * (i + lane)] = codes[lane];
    }
}

inline Scratch rope_scratch(const Args& op) { return {op.kv_bits == 8 ? 4 * 2 * padded_head_dim(op) : 0}; }

inline void rope_store(const Args& op, int64_t row, Worker& worker) {
    const int64_t size = op.head_dim, kv_index = op.kv_indices[row];
    const int64_t block = kv_index / kBlock * op.block_stride, token = kv_index % kBlock;
    float* qkv = op.x + row * op.x_stride;
    // A key is scattered over many lines, each of which it shares with its neighbours.
    const bool is_cold = !row || token % 16 == 0 || op.kv_indices[row - 1] != kv_index - 1;
    for (int64_t head = 0; is_cold && head < op.kv_heads; ++head)
        for (int64_t word = 0; word < size * op.kv_bits / 32; ++word)
            prefetch(op.keys + block + head * op.head_stride + 4 * (word * kBlock + token));
    for (int64_t head = 0; head < op.heads + op.kv_heads; ++head) {
        float* x = qkv + head * size;
        if (op.gain) rms_norm(x, op.gain + (head < op.heads ? 0 : size), size, op.epsilon, x);
        rope(x, op.rotation + op.index[row] * op.rotary_dim, op.rotary_dim / 2);
    }
    for (int64_t head = 0; head < op.kv_heads; ++head) {
        const int64_t base = block + head * op.head_stride;
        const float *key = qkv + (op.heads + head) * size, *value = key + op.kv_heads * size;
        if (op.kv_bits == 8) store_int8(op, key, value, head, base, token, worker.floats());
        else store_bf16(op, key, value, base, token);
    }
}

inline int64_t tasks(const Args& op) { return ceil_div(*op.live, task_rows(op)); }

template <void (*kOne)(const Args&, int64_t, Worker&)>
void run(const Args& op, int64_t task, Worker& worker) {
    const int64_t end = std::min<int64_t>(*op.live, (task + 1) * task_rows(op));
    for (int64_t row = task * task_rows(op); row < end; ++row) kOne(op, row, worker);
}

}  // namespace rows
