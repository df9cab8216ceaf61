"""Where an environment runs: on the loop, in a thread, or in a process of its own."""
