"""Triton kernels. They give the same bits as the CPU kernels."""
