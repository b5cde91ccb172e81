"""`coli serve`: HTTP in this process, and the engine in another, so that neither waits for the GIL."""
