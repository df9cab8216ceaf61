"""What an agent's `learn` is written against: the learner, its kept state, arenas and episodes."""
