"""The instruction sets of csrc/runtime/instruction_sets.h, fastest first. Importing this does not load torch."""

ISAS = ("amx", "avx512", "avx512-vnni", "avx-vnni", "avx2", "neon", "portable")
