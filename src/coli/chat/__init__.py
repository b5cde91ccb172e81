"""Between text and token ids: the tokenizer, the chat template, and the text of a stream of tokens."""
