// The order in which weights are fetched ahead of their use.
//
// A Xeon's or a Zen 3's core reads about 40% faster from several pages at once than from one. So where an op is
// `spread`, lines come from eight pages by turns, each page an eighth further along than the next.
#pragma once

// For each line of a page, how much further on lies the line that is fetched in its turn.
using Offsets = std::array<int32_t, 64>;

constexpr Offsets kInOrder = {}, kSpread = [] {
    Offsets offsets;
    for (int line = 0; line < 64; ++line) offsets[line] = (7 - line % 8) * 4096 + (line % 8 * 8 + line / 8 - line) * 64;
    return offsets;
}();

struct Prefetch {
    const int32_t* offsets;

    explicit INLINE Prefetch(bool spread) : offsets((spread ? kSpread : kInOrder).data()) {}
    INLINE void operator()(const uint8_t* turn) const { prefetch(turn + offsets[uintptr_t(turn) / 64 % 64]); }
};
