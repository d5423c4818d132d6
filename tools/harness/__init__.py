"""Runs compiled kernels through their C ABI and compares them with NumPy.

The integration tests, the benchmarks and the GPU bundle share this package.
It needs nothing but NumPy.
"""
