"""Import of slide files into the service, by command or from a watched directory."""
