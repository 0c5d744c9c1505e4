"""Measurements that the docs quote. `python -m benchmarks` runs them all."""
