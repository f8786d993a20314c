// Linear on rotated weights with AMX. It gives integer_linear.h's sums exactly.
//
// A pass takes 32 rows along all the inputs, a group at a time. The first also unpacks narrow weights into a panel.
#pragma once

namespace integer::on_amx {

constexpr int kPassRows = 2 * amx::kRows, kGroupSteps = kGroup / 4, kGroupRuns = kGroupSteps / kRunSteps;
constexpr int kGroupBytes = kGroup * kTile;
constexpr int kMinRows = 9;  // fewer are as fast on vectors
static_assert(kMinRows > kMaxOwnRows);
using Upper = amx::Sums<amx::kUnsigned, 0>;
using Lower = amx::Sums<amx::kUnsigned, 1>;

// A register is loaded whole, so the last pass reads past the block's rows. Their sums are dropped.
Scratch scratch(const Args& op) {
    const Scratch size = integer::scratch(op);
    if (op.kind != kLinear || op.max_rows < kMinRows) return size;
    return {round_up(size.each, 64) + (op.bits < 8 ? round_up(op.inputs, kGroup) * kTile : 0),
            size.shared + amx::kRows * int64_t(sizeof(Operands))};
}

template <int kBits>
void linear(const Args& op, const LinearTask& task, Worker& worker) {
    const auto [block, tile, first_row, rows] = task;
    const Memory memory(op, task, worker);
    const uint8_t* packed = op.weight + tile * op.tile_bytes;
    if (prepare<kRunSteps>(op, task, memory, worker)) amx::configure(amx::kRows);

    uint8_t* panel = worker.scratch + round_up(integer::scratch(op).each, 64);
    const uint8_t* weights = kBits < 8 ? panel : packed;
    const int64_t groups = ceil_div(op.inputs, kGroup), passes = ceil_div(rows, kPassRows);
    const int64_t packed_bytes = kGroupBytes * kBits / 8, ahead_step = round_up(ceil_div(packed_bytes, passes), 64);
    const uint8_t* ahead = packed + (passes > 1 ? op.tile_bytes : op.lookahead);
    const Prefetch fetch(op.spread);
    const auto unpack_group = [&](int64_t group) {
        if (kBits < 8 && group < groups)
            unpack<kBits>(op, packed + group * packed_bytes, kGroupRuns, panel + group * kGroupBytes);
    };

    unpack_group(0);
    for (int64_t row = 0; row < rows; row += kPassRows) {
        const int64_t count = std::min<int64_t>(kPassRows, rows - row);
        const int64_t claims = ceil_div(count, groups);  // all at once, they would hold up the loads
        Upper::clear(), Lower::clear();
        for (int64_t group = 0, step = 0; group < groups; ++group, step += kGroupSteps, ahead += ahead_step) {
            for (int64_t line = 0; line < ahead_step; line += 64) fetch(ahead + line);
            prefetch_outputs(op, tile, first_row + row + group * claims, std::min(claims, count - group * claims));
            if (!row) unpack_group(group + 1);
            const Operands* x = memory.operands + step / kSlabSteps * rows + row;
            Upper::add(x->steps + step % kSlabSteps, sizeof *x, weights + group * kGroupBytes, kLineBytes);
            if (count > amx::kRows) Lower::add(x[amx::kRows].steps + step % kSlabSteps, sizeof *x);
        }
        alignas(64) int32_t totals[kPassRows][kTile];
        Upper::write(totals, sizeof *totals);
        if (count > amx::kRows) Lower::write(totals + amx::kRows, sizeof *totals);
        epilogue(op, tile, first_row + row, count, [&](int64_t within, int column) {
            const Row& quantized = memory.rows[row + within];
            return to_floats(load<Ints>(totals[within] + column) + quantized.start) * quantized.scale;
        });
    }
}

double multiply_in_registers() {
    constexpr int kRounds = 512;
    amx::configure(amx::kRows);
    for (int round = 0; round < kRounds; ++round) Upper::dot<0>(), Upper::dot<1>(), Lower::dot<0>(), Lower::dot<1>();
    return 2.0 * kRounds * kPassRows * kGroupBytes;
}

void run(const Args& op, int64_t task, Worker& worker) {
    if (op.kind == kAttention && op.max_rows > attention::kSplitRows)
        return attention::run<attention::IntegerSpan<attention::AmxIntegerProducts>>(op, task, worker);
    if (op.kind != kLinear || *op.live < kMinRows || is_quantize_round(op, worker.round))
        return integer::run(op, task, worker);
    with_bits(op.bits, [&]<int kBits>() { on_amx::linear<kBits>(op, LinearTask(op, task), worker); });
}

}  // namespace integer::on_amx

constexpr IntegerKernels kAmxKernels = {{integer::on_amx::scratch, integer::begin, integer::on_amx::run},
                                        integer::on_amx::multiply_in_registers};
