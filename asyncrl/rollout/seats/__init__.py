"""`Seats`: many environments as one stream of arrays."""
