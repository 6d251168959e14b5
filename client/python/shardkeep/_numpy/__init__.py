"""NumPy's side of `_state.frameworks`."""
