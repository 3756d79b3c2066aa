"""What serving frameworks put around an attention kernel."""
