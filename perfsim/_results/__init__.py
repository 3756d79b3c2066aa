"""What a simulation gives back, and how it is explained and shown."""
