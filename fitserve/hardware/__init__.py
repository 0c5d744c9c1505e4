"""Read what this machine has and what is free: host memory, cores and GPUs."""
