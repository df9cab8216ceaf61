"""Environments: making, hosting and checking them, and playing them singly or as seats."""
