"""A run's config: its schema, and loading it."""
