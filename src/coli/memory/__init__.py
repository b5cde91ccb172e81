"""Where weights and attention state live: the plan, the reader, the expert cache and the page pool."""
