"""What an agent is handed: its config, actors, environments and learner."""
