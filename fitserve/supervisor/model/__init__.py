"""One model's own task: its states, its loads and its refits."""
