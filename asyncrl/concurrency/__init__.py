"""Threads, tasks, clocks, and the loop of a serial run."""
