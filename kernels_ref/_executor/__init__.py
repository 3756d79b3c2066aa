"""Running plans with NumPy values."""
