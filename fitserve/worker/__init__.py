"""The front's side of a worker process: its calls, its GPUs, its death and its hangs."""
