"""The built-in agents, written on the public library alone."""
