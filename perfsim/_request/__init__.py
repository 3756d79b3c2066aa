"""What a user asks about: a workload, its settings, and a model."""
