"""The edges: sockets, threads, logs, torch and files."""
