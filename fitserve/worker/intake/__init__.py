"""Turn what clients send into tokens and grammars, in processes whose crash, size or slowness hurts nobody else."""
