"""Nests of arrays: their rows and layouts, and their encoding."""
