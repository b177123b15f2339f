"""The operations behind the administration commands. Each works with or without a running service."""
