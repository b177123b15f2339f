"""The run queue: triggers, run records and workers."""
