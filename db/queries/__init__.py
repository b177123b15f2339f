"""Database queries, one module for each entity."""
