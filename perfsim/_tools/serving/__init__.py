"""The questions of someone who serves a model: which chip, and how long a step takes."""
