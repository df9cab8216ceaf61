"""A bound key: its backlog, its batches and its replicas."""
