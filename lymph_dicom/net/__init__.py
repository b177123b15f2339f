"""Clients for other systems. They take plain values, not database rows."""
