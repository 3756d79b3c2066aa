"""Stand-ins for a GPU, which PyTorch and Triton take for the real thing. Only this folder imports those two."""
