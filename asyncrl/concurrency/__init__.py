"""Tasks, threads, clocks and the serial loop."""
