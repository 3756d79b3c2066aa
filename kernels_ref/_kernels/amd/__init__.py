"""AITER's and MoonMath's attention for CDNA3."""
