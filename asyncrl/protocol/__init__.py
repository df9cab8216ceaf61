"""What travels between clients and servers, and what each side remembers. It does no I/O.

- What travels: `messages` (the kinds), `handshake`, `bodies` and `stats` (their records), `frames`
  and `routes` (model calls), and `stream` (bundles and pieces).
- What both sides obey: `limits` and `credit`.
- The client's side: `client_session`, with its `open_requests`, each of which is `pending`.
- The server's side: `reception`, with a `server_session` for each client.
"""
