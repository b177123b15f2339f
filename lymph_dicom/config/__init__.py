"""Settings and logging. The field names of the settings models are the public setting names."""
