"""When to run, workers, delivery and retention."""
