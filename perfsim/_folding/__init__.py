"""Seeing a steady state in a run, and skipping its repeats. There is no timing rule here."""
