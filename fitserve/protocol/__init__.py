"""The data that crosses between processes: to a worker, and to a client."""
