"""Fitting of a nuclear size profile to labeled cases."""
