"""What is on disk: published checkpoints, the container, and the conversion from one to the other."""
