// The ops that take one row at a time: embed, gather, and RoPE with the KV store.
#pragma once

namespace rows {

constexpr int kTaskRows = 8;

// The table is in int8 or bf16 tiles, so a token's values are a column of its tile.
inline void embed(const Args& op, int64_t row) {
    const int64_t token = op.index[row], column = token % kTile;
    const uint8_t* tile = op.weight + token / kTile * tile_bytes(op);
    float* out = op.out + row * op.outputs;
    for (int64_t i = 0; i < op.outputs; ++i) {
        const int64_t at = (i / 2 * kTile + column) * 2 + i % 2;
        if (op.format == kInt8) out[i] = int8_t(tile[at]) * op.scale[token];
        else out[i] = std::bit_cast<float>(uint32_t(load<uint16_t>(tile + 2 * at)) << 16);
    }
}

inline void gather(const Args& op, int64_t row) {
    std::memcpy(op.out + row * op.outputs, op.x + op.index[row] * op.x_stride, 4 * op.outputs);
}

inline void rotate(float* head, const float* cosines, int64_t half) {
    for (int64_t i = 0; i < half; i += kLanes) {
        const Floats low = load_part(head + i, half - i), high = load_part(head + half + i, half - i);
        const Floats cosine = load_part(cosines + i, half - i), sine = load_part(cosines + half + i, half - i);
        store_part(head + i, low * cosine - high * sine, half - i);
        store_part(head + half + i, high * cosine + low * sine, half - i);
    }
}

inline void rope_store(const Args& op, int64_t row) {
    const int64_t size = op.head_dim, width = round_up(size, kTile), slot = op.slots[row], offset = slot % kTile;
    float* qkv = op.x + row * op.x_stride;
    for (int64_t head = 0; head < op.kv_heads; ++head)  // a key is scattered over many lines, all cold
        for (int64_t i = 0; i < size; i += 2)
            prefetch(op.keys + slot / kTile * op.block_stride + head * op.head_stride + i * kTile + 2 * offset);
    for (int64_t head = 0; head < op.heads + op.kv_heads; ++head)
        rotate(qkv + head * size, op.rotation + op.index[row] * size, size / 2);
    for (int64_t head = 0; head < op.kv_heads; ++head) {
        const int64_t base = slot / kTile * op.block_stride + head * op.head_stride;
        const float *key = qkv + (op.heads + head) * size, *value = key + op.kv_heads * size;
        uint16_t *keys = op.keys + base + 2 * offset, *values = op.values + base + offset / 2 * 2 * width;
        for (int64_t i = 0; i < size; i += kLanes) {
            uint32_t key_bits[kLanes], value_bits[kLanes];
            store(key_bits, to_bf16(load_part(key + i, size - i)));
            store(value_bits, to_bf16(load_part(value + i, size - i)));
            UNROLL for (int lane = 0; lane < kLanes; lane += 2)
                store(keys + (i + lane) * kTile, key_bits[lane] | key_bits[lane + 1] << 16);
            UNROLL for (int lane = 0; lane < kLanes; ++lane) values[2 * (i + lane) + offset % 2] = value_bits[lane];
        }
    }
}

inline int64_t tasks(const Args& op) { return ceil_div(*op.live, kTaskRows); }

template <void (*kOne)(const Args&, int64_t)>
void run(const Args& op, int64_t task) {
    const int64_t end = std::min<int64_t>(*op.live, (task + 1) * kTaskRows);
    for (int64_t row = task * kTaskRows; row < end; ++row) kOne(op, row);
}

}  // namespace rows
