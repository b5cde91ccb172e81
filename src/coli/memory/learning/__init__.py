"""What is known of the router: forecasts within a run, history between runs, and recorded traces."""
