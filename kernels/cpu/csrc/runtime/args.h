// What Python hands over for each op, and what an instruction set's kernels offer the pool.
#pragma once

// Every standard header comes in here, before a file turns on an instruction set: inline library code that was
// compiled for AVX-512 could otherwise be the copy that the linker keeps.
#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

enum Kind : int64_t { kEmbed, kLinear, kRopeStore, kAttention, kGather, kSample };
enum Format : int64_t { kFp8, kInt8, kFp6, kBf16 };
enum Epilogue : int64_t { kStore, kAdd, kSwiglu };

constexpr int kTile = 32;   // outputs in a weight tile, and tokens in a KV block
constexpr int kGroup = 64;  // inputs are padded to this, and share an fp6 scale

// Mirrored by `Args` in library.py. The ops are described in ops.py, the layouts in weights.py and paged.py.
struct Args {
    Kind kind;
    int64_t max_rows, inputs, outputs, x_stride;
    const int32_t* live;  // rows in this step; for attention, sequences
    float *x, *out;
    int32_t* index;  // for each row: its token, position, source row or sampled token

    Format format;
    Epilogue epilogue;
    int64_t tiles, row_block, lookahead;
    const uint8_t* weight;
    const float* scale;
    const uint16_t* group_scale;
    const float *bias, *gain;

    int64_t heads, kv_heads, head_dim, block_stride, head_stride, table_stride, max_context;
    uint16_t *keys, *values;
    const float* rotation;
    const int32_t *slots, *query_start, *context, *block_table;

    const float* sampling;
    float epsilon;
};

struct Scratch {
    int64_t each = 0, shared = 0;  // bytes for each thread, and for all together
};

// A thread's view of the op that it is working on.
struct Worker {
    uint8_t *scratch, *shared;
    int64_t staged = -1;  // what its last task made ready for the next: a block of rows, or a task's first keys
};

struct Kernels {
    Scratch (*scratch)(const Args&);
    int64_t (*begin)(const Args&, uint8_t* shared);  // returns the number of tasks, which may run in any order
    void (*run)(const Args&, int64_t task, Worker&);
    void (*read)(const uint8_t* memory, int64_t bytes);
    double (*burn)();  // returns the FLOPs that it did
};

extern const Kernels kAvx512, kAvx2, kPortable;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// The bytes of 8 inputs of a weight tile, and of a whole tile.
constexpr int chunk_bytes(Format format) { return kTile * (format == kBf16 ? 16 : format == kFp6 ? 6 : 8); }
inline int64_t tile_bytes(const Args& op) { return round_up(op.inputs, kGroup) / 8 * chunk_bytes(op.format); }

#define INLINE inline __attribute__((always_inline))
// Into L2, which can have many more lines on their way than L1.
INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

#define UNROLL _Pragma("GCC unroll 16")
#if defined(__x86_64__)
#define VECTOR_REGISTER "+v"
#elif defined(__aarch64__)
#define VECTOR_REGISTER "+w"
#else
#define VECTOR_REGISTER "+m"
#endif

// Compiles what lies between them for an instruction set that the rest of the library does not assume.
#define PRAGMA(...) _Pragma(#__VA_ARGS__)
#ifdef __clang__
#define BEGIN_TARGET(features) PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define END_TARGET PRAGMA(clang attribute pop)
#else
#define BEGIN_TARGET(features) PRAGMA(GCC push_options) PRAGMA(GCC target(features))
#define END_TARGET PRAGMA(GCC pop_options)
#endif
