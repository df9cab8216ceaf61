"""What a server needs from a model, and the versions of its weights."""
