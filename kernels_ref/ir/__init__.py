"""The intermediate representation: all that the engine sees of a kernel."""
