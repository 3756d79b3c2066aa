"""The timing model. `rules` defines it, `call` plays it with simpy, and the rest turns the IR into its arrays."""
