"""Users, tokens and browser sessions of the HTTP port."""
