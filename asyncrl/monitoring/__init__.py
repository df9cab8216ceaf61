"""Seeing what a run does: its progress, status, metrics and curves."""
