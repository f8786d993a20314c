// What Python hands over for each op, and what an instruction set's kernels offer the pool.
#pragma once

// Every standard header comes in here, before a file turns on an instruction set: inline library code that was
// compiled for AVX-512 could otherwise be the copy that the linker keeps.
#include <sched.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <limits>
#include <new>
#include <type_traits>
#include <utility>
#ifdef __aarch64__
#include <arm_neon.h>
#endif

enum Kind : int64_t {
    kEmbed, kLinear, kRopeStore, kAttention, kGather, kSample, kRoughHead, kAddRows, kLayerNorm, kLowRank, kGate,
    kAddNorm, kSigmoidGate, kConv, kDeltaRule, kProcessLogits, kTopLogprobs
};
enum Epilogue : int64_t { kStore, kAdd, kSwiglu, kGelu, kGeglu };

constexpr int kTile = 32;   // outputs in a weight tile
constexpr int kGroup = 64;  // a weight's inputs are padded to this
constexpr int kBlock = 32;  // tokens in a KV block
constexpr int kTasksPerThread = 8;  // with fewer, threads would idle for much of the last

// The fields of Args. library.py builds its structure from the same list.
// Python's ops/ describes the ops, and layouts/ their tensors.
#define ARGS(F) \
    F(Kind, kind) F(int64_t, max_rows) F(int64_t, inputs) F(int64_t, outputs) F(int64_t, x_stride) \
    F(int64_t, threads) /* that its tasks are cut for */ \
    F(const int32_t*, live) /* rows in this step; for attention and the ops with state, sequences */ \
    F(float*, x) F(float*, out) \
    F(int32_t*, index) /* for each row: its token, position, source row, adapter or sampled token */ \
    F(int64_t, format) /* of a plain weight, its place in formats.h */ \
    F(int64_t, bits)   /* of a rotated weight, and else 0 */ \
    F(Epilogue, epilogue) F(int64_t, tiles) F(int64_t, tile_bytes) \
    F(int64_t, row_block) F(int64_t, lookahead) F(int64_t, spread) \
    F(const uint8_t*, weight) F(const uint8_t*, levels) F(const float*, scale) \
    F(const float*, bias) F(const float*, gain) F(const float*, balance) F(const float*, mix) \
    F(const float*, centre) /* of the int8 KV's keys, or of the head's inputs */ \
    F(const uint8_t*, rough) F(const float*, rough_terms) F(const float*, mean_row) F(const float*, directions) \
    F(int64_t, rough_first) \
    F(const float*, processing) F(const int32_t*, drafts) F(const int32_t*, counts) F(const float*, logit_bias) \
    F(const uint32_t*, masks) F(const int32_t*, parts) F(int64_t, rank) \
    F(int64_t, heads) F(int64_t, kv_heads) F(int64_t, head_dim) F(int64_t, kv_bits) F(int64_t, causal) \
    F(int64_t, block_stride) F(int64_t, head_stride) F(int64_t, table_stride) \
    F(int64_t, max_context) F(uint8_t*, keys) F(uint8_t*, values) F(const float*, rotation) \
    F(const int32_t*, kv_indices) F(const int32_t*, query_start) F(const int32_t*, context) \
    F(const int32_t*, block_table) F(const float*, sampling) F(int64_t, window) F(int64_t, rotary_dim) \
    F(float*, state) F(int64_t, state_stride) F(const int32_t*, state_sources) F(const int32_t*, state_saves) \
    F(int64_t, taps) F(int64_t, gated) F(int64_t, value_dim) F(const float*, gates) F(int64_t, gates_stride) \
    F(float, epsilon)

#define DECLARE_FIELD(type, name) type name;
struct Args {
    ARGS(DECLARE_FIELD)
};

struct Scratch {
    int64_t each = 0, shared = 0;  // bytes for each thread, and for all together
};

// A thread's view of the op that it is working on.
struct Worker {
    uint8_t *scratch, *shared;
    int64_t round = 0;
    int64_t packed = -1;  // what its last task made ready for the next: a block of rows, or a task's first keys

    float* floats() const { return reinterpret_cast<float*>(scratch); }
};

struct Kernels {
    Scratch (*scratch)(const Args&);
    // Returns the number of tasks in a round, which may run in any order. The op ends at the first round with none.
    int64_t (*begin)(const Args&, int64_t round, uint8_t* shared);
    void (*run)(const Args&, int64_t task, Worker&);
};

struct FloatKernels : Kernels {
    int64_t (*find_format)(const char* name);  // -1 if there is none
    void (*read)(const uint8_t* memory, int64_t bytes, bool spread);
};

// For the ops on rotated weights, and attention on the int8 KV.
struct IntegerKernels : Kernels {
    double (*multiply_in_registers)();  // returns the operations that it did
};

extern const FloatKernels kFloatAmx, kFloatAvx512, kFloatAvx2, kFloatPortable;
extern const IntegerKernels kIntegerAmx, kIntegerAvx512, kIntegerAvxVnni, kIntegerAvx2, kIntegerNeon, kIntegerPortable;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
constexpr int64_t padded_head_dim(const Args& op) { return round_up(op.head_dim, 32); }

#define INLINE inline __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))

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
