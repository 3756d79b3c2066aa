"""Running TTIR with NumPy, for many programs and iterations at once."""
