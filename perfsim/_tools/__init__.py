"""What is built on the pipeline: sweeps, tuning, claims, calibration and charts."""
