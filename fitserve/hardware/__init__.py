"""Read what is free: NVML, cgroups and host memory."""
