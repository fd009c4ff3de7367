"""The store protocol, and its Redis and SQLite implementations."""
