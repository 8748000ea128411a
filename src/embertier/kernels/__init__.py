"""Arrays in, arrays out: `cpu` (Numba), `gpu` (Triton) and a plain NumPy `reference`."""
