"""GGUF files, read where they lie."""
