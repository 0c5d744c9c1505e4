"""The requests that wait for a model, and the answers that it owes."""
