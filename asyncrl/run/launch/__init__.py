"""Starting and supervising a run's processes."""
