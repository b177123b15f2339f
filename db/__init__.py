"""The database's models and every query."""
