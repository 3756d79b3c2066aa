"""The charts, one a file, and the page that holds them all. `perfsim.plot` is their public face."""
