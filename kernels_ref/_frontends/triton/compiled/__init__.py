"""What the later stages of the compiler made of a kernel."""
