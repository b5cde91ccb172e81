"""Copies of a model on other drives: staging them, checking them, and sharing reads among them."""
