"""Checking formulas and published claims against what kernels do."""
