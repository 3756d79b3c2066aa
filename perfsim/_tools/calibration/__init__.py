"""Fitted constants: what they mean, where they are kept, and fitting and testing them against timings."""
