"""Be a local server's client: start one, chat with it, or run a coding agent on it."""
