"""From an environment's spaces to what networks take and give. It has no torch, for workers."""
