"""From names and arrays to a recorded call, and to its values."""
