"""Numba kernels: arrays in, arrays out. They know no emission family and no engine."""
