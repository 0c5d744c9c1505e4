"""Find the best settings that fit a budget. Start reading at `make_plan` in `planner.py`."""
