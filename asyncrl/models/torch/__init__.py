"""Serving torch modules."""
