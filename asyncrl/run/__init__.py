"""Running an agent: the coordinator, the roles, launching them, and the run's folder."""
