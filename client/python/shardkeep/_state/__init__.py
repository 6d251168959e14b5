"""States, keys and values, with no framework and no server."""
