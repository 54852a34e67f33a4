"""Each module translates some routes to the calls and results of `server.messages`, and lists them as `routes`."""
