"""The frozen models that a chip is made of."""
