"""The worker process, and the only place that imports llama_cpp."""
