// The formats that the float kernels read in tiles. Python asks for them by name. Each has
//
//   Dot           the dot product that it goes through
//   kChunkBytes   the size of 8 inputs of a tile
//   widen         one step of such a chunk, from some column on, in units of kScale
#pragma once

#include "bf16.h"
#include "fp8.h"
#include "scaled_bf16.h"

// Calls visit(format, number) for each.
template <class Visit>
INLINE void for_formats(Visit visit) {
    visit(Bf16{}, 0);
    visit(Fp8{}, 1);
    visit(ScaledBf16{}, 2);
}

inline int64_t find_format(const char* name) {
    int64_t found = -1;
    for_formats([&](auto format, int number) { found = std::strcmp(name, format.kName) ? found : number; });
    return found;
}
