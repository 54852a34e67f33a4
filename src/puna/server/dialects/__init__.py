"""Each module translates some routes to the calls and events of `server.messages`, and lists them as `routes`."""
