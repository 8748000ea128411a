"""Numba kernels. They check nothing: callers validate shapes and dtypes first."""
