"""What an agent is written against: actors, environments, the learner, arenas and episodes."""
