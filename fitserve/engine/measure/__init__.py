"""Find out what a load takes: by dry runs before it, by a proof after it, and by watching for a spill."""
