// How attention is cut into tasks, and where a task's keys and values lie.
#pragma once

namespace attention {

constexpr int kSpan = 256;      // tokens of context under one softmax
constexpr int kTaskRows = 96;   // query heads times tokens
constexpr int kSplitRows = 16;  // a step with no more tokens than this has too few tasks unless spans are split off

struct Shape {
    int64_t group, width, result, task_tokens, task_rows, max_spans;
    bool split;
    float scale;  // from a score to a power of two

    explicit Shape(const Args& op)
        : group(op.heads / op.kv_heads), width(padded_head_dim(op)), result(width + 16),
          task_tokens(std::clamp<int64_t>(kTaskRows / group, 1, op.max_rows)), task_rows(task_tokens * group),
          max_spans(ceil_div(op.max_context, kSpan)), split(op.max_rows <= kSplitRows),
          scale(kLog2E / std::sqrt(float(op.head_dim))) {}
};

struct Task {
    int64_t sequence, kv_head, first_token, tokens, first_position, span, spans;
};

// Finds the task with this number. If there is none, returns how many there are.
inline int64_t find_task(const Args& op, const Shape& shape, int64_t number, Task& task) {
    int64_t passed = 0;
    for (int64_t sequence = 0; sequence < *op.live; ++sequence) {
        const int64_t start = op.query_start[sequence], tokens = op.query_start[sequence + 1] - start;
        const int64_t pieces = tokens == 1 ? 1 : ceil_div(tokens, shape.task_tokens);
        const int64_t spans = shape.split ? ceil_div(op.context[sequence], kSpan) : 1;
        if (const int64_t local = number - passed; local < op.kv_heads * pieces * spans) {
            const int64_t offset = local / spans % pieces * shape.task_tokens;
            task = {sequence, local / spans / pieces, start + offset, std::min(shape.task_tokens, tokens - offset),
                    op.context[sequence] - tokens + offset, local % spans, spans};
            break;
        }
        passed += op.kv_heads * pieces * spans;
    }
    return passed;
}

// The blocks of one span in the order that they are read: keys, values, and then the first keys of the next span.
// They lie apart, where the hardware cannot guess them, so a cursor fetches them some blocks before they are needed.
struct Blocks {
    static constexpr int kLead = 4;
    const uint8_t* list[2 * kSpan / kBlock + kLead];
    int64_t count, bytes, next = 0, offset = 0;

    const uint8_t* keys(int64_t block) const { return list[block]; }
    const uint8_t* values(int64_t block) const { return list[count + block]; }
    const uint8_t* key_scales(uint64_t token) const { return values(token / kBlock) + bytes + 4 * (token % kBlock); }
    const uint8_t* value_scales(uint64_t token) const { return key_scales(token) + 4 * kBlock; }

    template <class Kv>
    static constexpr int kChunkBytes = 8 * kBlock * Kv::kItemBytes;

    template <class Kv>
    INLINE const uint8_t* next_to_fetch() {
        const uint8_t* chunk = list[next] + offset;
        if ((offset += kChunkBytes<Kv>) == bytes) offset = 0, ++next;
        return chunk;
    }
};

// Lists up to `most` blocks of a task's keys or values from the position `start`, and returns how many there are.
inline int64_t list_blocks(const Args& op, const uint8_t* pool, const Task& task, int64_t start, int64_t most,
                           const uint8_t** list) {
    const int32_t* table = op.block_table + task.sequence * op.table_stride + start / kBlock;
    const int64_t count = std::clamp<int64_t>(ceil_div(task.first_position + task.tokens - start, kBlock), 0, most);
    for (int64_t i = 0; i < count; ++i)
        list[i] = pool + table[i] * op.block_stride + task.kv_head * op.head_stride;
    return count;
}

inline Blocks locate(const Args& op, const Task& task, int64_t start, const Task& next, int64_t next_start) {
    Blocks blocks;
    blocks.bytes = kBlock * padded_head_dim(op) * op.kv_bits / 8;
    blocks.count = list_blocks(op, op.keys, task, start, kSpan / kBlock, blocks.list);
    const uint8_t** end = blocks.list + blocks.count;
    end += list_blocks(op, op.values, task, start, kSpan / kBlock, end);
    const int64_t next_keys = list_blocks(op, op.keys, next, next_start, Blocks::kLead, end);
    end += next_keys + list_blocks(op, op.values, next, next_start, Blocks::kLead - next_keys, end + next_keys);
    std::fill(end, std::end(blocks.list), end[-1]);
    for (int64_t token = 0; op.kv_bits == 8 && token < blocks.count * kBlock; token += 16)
        prefetch(blocks.key_scales(token)), prefetch(blocks.value_scales(token));
    return blocks;
}

}  // namespace attention
