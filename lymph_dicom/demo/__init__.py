"""A demonstration that sends a synthetic slide through the whole service."""
