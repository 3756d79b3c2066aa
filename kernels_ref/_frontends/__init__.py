"""The ways to write a kernel. Each turns its own text into the IR."""
