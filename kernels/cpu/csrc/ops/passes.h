// A kernel keeps the sums of up to kMaxRows rows in registers, so it is compiled for each number of rows.
#pragma once

// Calls Kernel::run<rows>(args...).
template <class Kernel, int kMost = kMaxRows, int kRows = 1, class... Arguments>
INLINE void with_rows(int64_t rows, Arguments&&... args) {
    if (rows == kRows) Kernel::template run<kRows>(args...);
    else if constexpr (kRows < kMost) with_rows<Kernel, kMost, kRows + 1>(rows, args...);
}
