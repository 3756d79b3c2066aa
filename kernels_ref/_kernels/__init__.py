"""The built-in kernels. Each is mostly a plan: the rules by which its vendor deals work to cores."""
