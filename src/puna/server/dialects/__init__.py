"""Each module translates some routes to the calls and events of `engines.messages`, and lists them as `routes`."""
