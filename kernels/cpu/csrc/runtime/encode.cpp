// The inner loops of `encode` in layouts/rotated.py, which has the reasons. They are the same on every instruction set.
#include <vector>

#include "args.h"

namespace {

#include "../isa/vector128.h"

#include "../formats/levels.h"
#include "../ops/rotate.h"

constexpr int kFine = 8, kApart = kGroup / 4;
constexpr float kLongest = 190;

// Of what a row puts in one short sum.
float longest(const float* row, int64_t width, int64_t sum_steps) {
    float most = 0;
    for (const float* pair = row; pair < row + width; pair += 2 * kApart)
        for (int64_t first = 0; first < kApart; first += sum_steps) {
            Floats squares = {};
            for (int64_t step = first; step < first + sum_steps; step += kLanes) {
                const Floats a = load(pair + step), b = load(pair + kApart + step);
                squares += a * a + b * b;
            }
            most = std::max(most, sum_of(squares));
        }
    return std::sqrt(most);
}

float dot(const float* a, const float* b, int64_t width) {
    Floats sums[4] = {};
    for (int64_t i = 0; i < width; i += 4 * kLanes)
        UNROLL for (int j = 0; j < 4; ++j) sums[j] += load(a + i + j * kLanes) * load(b + i + j * kLanes);
    return sum_of((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

// `to` is the row's column of its tile's first line.
void pack(const uint8_t* codes, int64_t width, int bits, uint8_t* to) {
    for (int64_t first = 0; first < width / 4; first += kRunSteps, to += bits * kLineBytes) {
        uint32_t steps[kRunSteps], lines[kRunSteps] = {};
        UNROLL for (int step = 0; step < kRunSteps; ++step) {
            const uint8_t* at = codes + first / kApart * kGroup + first % kApart + step;
            steps[step] = at[0] | at[kApart] << 8 | at[2 * kApart] << 16 | uint32_t(at[3 * kApart]) << 24;
            lines[step / 2] |= (steps[step] & 0x0f0f0f0f) << step % 2 * 4;
            lines[4] |= (steps[step] >> 4 & 0x01010101) << step, lines[5] |= (steps[step] >> 5 & 0x01010101) << step;
        }
        for (int line = 0; line < bits; ++line) store(to + line * kLineBytes, (bits == 8 ? steps : lines)[line]);
    }
}

}  // namespace

// `values` are whole tiles of balanced rows. `nearest` has the code for each place, and `levels` each code's byte.
// A row's root mean square is `spread` levels, or with none, its largest value is `largest`.
extern "C" __attribute__((visibility("default"))) void llamita_encode(
    const float* values, int64_t rows, int64_t width, const float* mix, int64_t bits, int64_t sum_steps, float spread,
    float largest, const uint8_t* nearest, const uint8_t* levels, uint8_t* data, float* scales) {
    std::vector<float> buffer(2 * width), rounded(width);
    std::vector<uint8_t> code_room(width);
    float level_at[256 * kFine], *const out = rounded.data();
    uint8_t* const codes = code_room.data();
    for (int place = 0; place < 256 * kFine; ++place) level_at[place] = levels[nearest[place]] - kZero;

    for (int64_t index = 0; index < rows; ++index, values += width) {
        for (int64_t i = 0; i < width; i += kLanes) store(&buffer[i], load(values + i) * rotation_scale(width));
        const float *row = rotate(buffer.data(), width, mix), squares = dot(row, row, width);
        Floats peak = {};
        for (int64_t i = 0; i < width && !spread; i += kLanes) peak = max(abs(load(row + i)), peak);
        float step = spread ? std::sqrt(squares / width) / spread
                            : std::max(max_of(peak) / largest, longest(row, width, sum_steps) / (kLongest - 1));
        step = std::max(1e-30f, step);
        do {
            for (int64_t i = 0; i < width; i += kLanes) {
                const Floats above = max(load(row + i) * (kFine / step) + 128 * kFine, Floats{});
                const Ints places = __builtin_convertvector(-max(-above, splat(1 - 256 * kFine)), Ints);
                UNROLL for (int lane = 0; lane < kLanes; ++lane)
                    codes[i + lane] = nearest[places[lane]], out[i + lane] = level_at[places[lane]];
            }
            step *= 1.02f;
        } while (longest(out, width, sum_steps) > kLongest);
        const float overlap = dot(row, out, width);
        scales[index] = overlap > 0 ? squares / overlap : 0;
        pack(codes, width, bits, data + index / kTile * width * bits * kTile / 8 + index % kTile * 4);
    }
}
