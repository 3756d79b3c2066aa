"""Functions that take and return arrays, one for each problem."""
