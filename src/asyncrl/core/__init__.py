"""Decisions without sockets, clocks or torch."""
