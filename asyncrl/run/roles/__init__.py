"""What each of a run's processes does."""
