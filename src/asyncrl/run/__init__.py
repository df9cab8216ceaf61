"""Running an agent: configs, processes, the run folder and the command line."""
