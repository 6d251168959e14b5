"""Connections, saves and loads. They reach arrays only through `_state.frameworks`."""
