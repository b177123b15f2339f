"""Sends the outbox to its destinations."""
