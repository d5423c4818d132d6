"""Benchmarks: our kernels beside their peers, interleaved in one run."""
