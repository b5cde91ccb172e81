"""From token ids to token ids: the passes over a loaded model, sampling, and their figures."""
