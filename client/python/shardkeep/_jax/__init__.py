"""Turns JAX's pytrees into the boxes and buffers that `_numpy` saves and loads, and back."""
