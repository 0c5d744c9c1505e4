"""The HTTP layer: OpenAI's routes, probes and metrics."""
