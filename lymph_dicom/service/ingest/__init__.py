"""Assignment of received instances to cases and slides."""
