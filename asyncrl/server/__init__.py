"""The server: models, functions, queues and the store behind one address."""
