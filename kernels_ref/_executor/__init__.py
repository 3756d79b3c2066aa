"""Global memory and messages with NumPy values, for a front end to run its bodies on."""
