"""`puna bench`: timing models, operations and servers, and describing the machine that did it."""
