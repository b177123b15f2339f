"""Code that several analyses share."""
