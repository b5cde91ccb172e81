"""The top tier: which weights lie on GPUs. What lies there is not in RAM."""
