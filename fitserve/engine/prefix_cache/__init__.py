"""Keep computed prefixes, in the slots, on the host and on disk, so that no prompt is prefilled twice."""
