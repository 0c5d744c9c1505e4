"""Find the best settings that fit a budget."""
