// The gated delta rule. A task takes one value head through all of one sequence's rows.
//
// Prefill runs the recurrence too, since the chunked form adds in another order than decode. The columns of a state do
// not mix, so a strip of them stays in L1 while a tile of rows passes over it.
#pragma once

namespace delta {

constexpr int kStrip = 32, kVectors = kStrip / kLanes;  // as in Python's DeltaRule
constexpr int kTileRows = 32;
constexpr float kMinLogDecay = -44;  // a smaller decay is 0, or the state would go subnormal

struct Token {
    const float *query, *key, *value;
    float decay, beta;
};

// In floats. Scratch holds a state, and a tile's queries, keys, values and results.
struct Sizes {
    int64_t keys, values, strip, state, row;

    explicit Sizes(const Args& op)
        : keys(round_up(op.head_dim, 16)), values(round_up(op.value_dim, kStrip)), strip(op.head_dim * kStrip),
          state(op.head_dim * values), row(2 * (keys + values)) {}
};

inline Scratch scratch(const Args& op) {
    const Sizes sizes(op);
    return {4 * (sizes.state + kTileRows * sizes.row)};
}

INLINE const float* l2_normalize(float length, const float* x, int64_t size, float* to) {
    const float factor = length * inverse_rms(x, size, 1e-6f / size) / std::sqrt(float(size));
    for (int64_t i = 0; i < size; i += kLanes) store(to + i, load_part(x + i, size - i) * factor);
    return to;
}

// Where one head's inputs lie in a row of x, and of the gates.
struct Head {
    int64_t number, query, key, value, gate;

    Head(const Args& op, int64_t number)
        : number(number), query(number / (op.heads / op.kv_heads) * op.head_dim), key(query + op.kv_heads * op.head_dim),
          value(2 * op.kv_heads * op.head_dim + number * op.value_dim), gate(number * op.value_dim) {}
};

INLINE void prefetch_token(const Args& op, const Head& head, int64_t row) {
    const float *x = op.x + row * op.x_stride, *gates = op.gates + row * op.gates_stride;
    prefetch_row(x + head.query, op.head_dim), prefetch_row(x + head.key, op.head_dim);
    prefetch_row(x + head.value, op.value_dim), prefetch_row(gates + head.gate, op.value_dim);
    for (int64_t part = 0; part < 2; ++part) prefetch(gates + op.heads * (op.value_dim + part) + head.number);
}

// The rates are in `scale`.
inline Token pack(const Args& op, const Sizes& sizes, const Head& head, int64_t row, float* buffer) {
    const float* x = op.x + row * op.x_stride;
    const float* scalars = op.gates + row * op.gates_stride + op.heads * op.value_dim + head.number;
    const float raw = scalars[op.heads] + op.scale[op.heads + head.number];
    const float log_decay = -std::exp(op.scale[head.number]) * (raw > 20 ? raw : std::log1p(std::exp(raw)));
    float* value = buffer + 2 * sizes.keys;
    for (int64_t i = 0; i < sizes.values; i += kLanes) store(value + i, load_part(x + head.value + i, op.value_dim - i));
    return {l2_normalize(1 / std::sqrt(float(op.head_dim)), x + head.query, op.head_dim, buffer),
            l2_normalize(1, x + head.key, op.head_dim, buffer + sizes.keys), value,
            log_decay < kMinLogDecay ? 0 : std::exp(log_decay), 1 / (1 + std::exp(-scalars[0]))};
}

#define EACH UNROLL for (int i = 0; i < kVectors; ++i)

// What a strip holds for a key. Meanwhile it fetches the next strip.
INLINE void recall(const float* strip, int64_t depth, const float* key, Floats (&held)[kVectors]) {
    EACH held[i] = Floats{};
    for (int64_t line = 0; line < depth; ++line, strip += kStrip) {
        prefetch_row(strip + depth * kStrip, kStrip);
        EACH held[i] = fma(load(strip + i * kLanes), splat(key[line]), held[i]);
    }
}

// One token's change to a strip, and its result. The same sweep does `recall` for the next key, to the same bits.
INLINE void update(const float* from, float* to, int64_t depth, const Token& token, int64_t column, const float* next_key,
                   Floats (&held)[kVectors], float* result) {
    const Floats decay = splat(token.decay);
    const float *query = token.query, *key = token.key;
    Floats delta[kVectors], read[kVectors] = {};
    EACH delta[i] = (load(token.value + column + i * kLanes) - held[i] * decay) * token.beta;
    EACH held[i] = Floats{};
    for (int64_t line = 0; line < depth; ++line, from += kStrip, to += kStrip) {
        const Floats own = splat(key[line]), asked = splat(query[line]), next = splat(next_key[line]);
        EACH {
            const Floats cell = fma(own, delta[i], load(from + i * kLanes) * decay);
            store(to + i * kLanes, cell);
            read[i] = fma(cell, asked, read[i]), held[i] = fma(cell, next, held[i]);
        }
    }
    EACH store(result + column + i * kLanes, read[i]);
}

#undef EACH

inline void finish_row(const Args& op, const Head& head, int64_t row, const float* result) {
    const int64_t size = op.value_dim;
    const float *gates = op.gates + row * op.gates_stride + head.gate, norm = inverse_rms(result, size, op.epsilon);
    float* out = op.out + row * op.outputs + head.gate;
    for (int64_t i = 0; i < size; i += kLanes) {
        const Floats normed = load(result + i) * norm * load_part(op.gain + i, size - i);
        store_part(out + i, normed * silu(load_part(gates + i, size - i)), size - i);
    }
}

inline void run(const Args& op, int64_t task, Worker& worker) {
    const Sizes sizes(op);
    const Head head(op, task % op.heads);
    const int64_t sequence = task / op.heads, depth = op.head_dim, end = op.query_start[sequence + 1];
    float *unsaved = worker.floats(), *buffer = unsaved + sizes.state;
    const auto state_in = [&](int64_t index) {
        return index < 0 ? unsaved : op.state + index * op.state_stride + head.number * sizes.state;
    };
    const auto result = [&](int64_t index) { return buffer + (index + 1) * sizes.row - sizes.values; };
    int64_t source = op.state_sources[sequence];
    if (source < 0) std::memset(unsaved, 0, 4 * sizes.state);

    for (int64_t first = op.query_start[sequence]; first < end; first += kTileRows) {
        const int64_t rows = std::min<int64_t>(kTileRows, end - first);
        Token tokens[kTileRows];
        for (int64_t i = 0; i < rows; ++i) tokens[i] = pack(op, sizes, head, first + i, buffer + i * sizes.row);
        for (int64_t column = 0; column < sizes.values; column += kStrip) {
            const int64_t offset = column / kStrip * sizes.strip;
            const float* from = state_in(source) + offset;
            Floats held[kVectors];
            recall(from, depth, tokens[0].key, held);
            for (int64_t i = 0; i < rows; ++i) {
                if (!column && first + kTileRows + i < end) prefetch_token(op, head, first + kTileRows + i);
                float* to = state_in(op.state_saves[first + i]) + offset;
                update(from, to, depth, tokens[i], column, tokens[std::min(i + 1, rows - 1)].key, held, result(i));
                from = to;
            }
        }
        source = op.state_saves[first + rows - 1];
        for (int64_t i = 0; i < rows; ++i) finish_row(op, head, first + i, result(i));
    }
}

}  // namespace delta
