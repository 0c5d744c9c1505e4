"""What `fitserve chat` and `run` are made of."""
