// A kernel keeps the sums of up to kMaxRows rows in registers, so it is compiled for each number of rows.
#pragma once

// Rows are cut into the fewest passes, of equal height.
constexpr int64_t pass_height(int64_t rows) { return ceil_div(rows, ceil_div(rows, kMaxRows)); }

// Calls Kernel::run<rows>(args...).
template <class Kernel, int kMax = kMaxRows, int kRows = 1, class... Arguments>
INLINE void with_rows(int64_t rows, Arguments&&... args) {
    if (rows == kRows) Kernel::template run<kRows>(args...);
    else if constexpr (kRows < kMax) with_rows<Kernel, kMax, kRows + 1>(rows, args...);
}
