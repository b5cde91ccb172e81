"""The tokenizer that a GGUF file's metadata describes."""
