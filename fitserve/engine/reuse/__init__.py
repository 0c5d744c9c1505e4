"""Keep what has been computed, in the slots, on the host and on disk, so that no prompt is read twice."""
