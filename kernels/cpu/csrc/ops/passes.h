// A kernel keeps the sums of up to kMaxRows rows in registers, so it is compiled for each number of rows.
#pragma once

// Rows are cut into the fewest passes, of equal height.
constexpr int64_t pass_height(int64_t rows) { return ceil_div(rows, ceil_div(rows, kMaxRows)); }

// The vectors of outputs whose sums fit in registers, for so many rows.
constexpr int vectors_for(int rows) { return std::min(kTile / kLanes, 2 * rows <= kMaxRows ? 4 : 2); }

#define EACH_SUM UNROLL for (int row = 0; row < kRows; ++row) UNROLL for (int i = 0; i < kVectors; ++i)

// Calls Kernel::run<rows>(args...).
template <class Kernel, int kMax = kMaxRows, int kRows = 1, class... Arguments>
INLINE void with_rows(int64_t rows, Arguments&&... args) {
    if (rows == kRows) Kernel::template run<kRows>(args...);
    else if constexpr (kRows < kMax) with_rows<Kernel, kMax, kRows + 1>(rows, args...);
}
