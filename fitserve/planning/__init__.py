"""Ask a worker what would fit, without serving anything."""
