"""The bookkeeping beside a run's server."""
