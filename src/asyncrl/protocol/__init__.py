"""What travels between clients and servers: errors, nests, the codec and messages."""
