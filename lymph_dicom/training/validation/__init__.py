"""Validates a frozen nuclear-size profile on independent, labeled cases."""
