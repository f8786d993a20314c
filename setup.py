"""Builds the CPU kernels. Everything else is in pyproject.toml."""

from glob import glob

from setuptools import Extension, setup

native = Extension(
    "llamita.kernels.cpu._native",
    sources=sorted(glob("src/llamita/kernels/cpu/csrc/*/*.cpp")),
    depends=sorted(glob("src/llamita/kernels/cpu/csrc/*/*.h")),
    # Contraction would let the compiler round two instances of one kernel differently.
    extra_compile_args=[
        "-std=c++20",
        "-O3",
        "-g0",
        "-ffp-contract=off",
        "-falign-loops=64",  # or an unrelated edit moves the inner loops, and prefill by 5%
        "-fvisibility=hidden",
        "-pthread",
    ],
    extra_link_args=["-pthread"],
    optional=True,  # Without a compiler the torch backends serve, and start-up says why.
)

setup(ext_modules=[native])
