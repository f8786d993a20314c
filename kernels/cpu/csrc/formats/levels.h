// Rotated weights of any format, as layouts/rotated.py lays them out. Each becomes a byte: its level plus kZero.
//
// A line is one step: four inputs for each output of a tile. A run is eight steps, in as many lines as a code has bits.
// Codes narrower than a byte keep their low four bits two steps to a line, and each further bit eight steps to a line.
#pragma once

constexpr int kZero = 120, kLineBytes = 4 * kTile, kRunSteps = 8;

template <int kBits>
struct Levels {
    static constexpr int kRunBytes = kBits * kLineBytes;
    Table<std::min(kBits, 6)> table;

    explicit INLINE Levels(const Args& op) {
        if constexpr (kBits < 8) table.fill(op.levels);
    }

    INLINE Bytes read(const uint8_t* runs, int steps, int column) const {
        const uint8_t* run = runs + steps / kRunSteps * kRunBytes;
        const int step = steps % kRunSteps;
        const auto line = [&](int number) { return load<Halves>(run + number * kLineBytes + 4 * column); };
        if constexpr (kBits == 8) return Bytes(line(step));
        const Bytes low = Bytes(line(step / 2) >> step % 2 * 4) & 15;
        return table.look_up(low, kBits > 4 ? Bytes(line(4) << (7 - step)) : Bytes{},
                             kBits > 5 ? Bytes(line(5) << (7 - step)) : Bytes{});
    }
};
