"""The Triton front end: it evaluates the compiler's TTIR, and writes the IR from what that did."""
