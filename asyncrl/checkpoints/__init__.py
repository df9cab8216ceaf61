"""Checkpoints on disk, and the counters that outlive a process."""
