"""What travels between clients and servers: messages, limits, credit and sessions."""
