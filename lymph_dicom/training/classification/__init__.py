"""Cross-validates, trains and evaluates the classifiers that a laboratory fits to its own cases."""
