"""The rules. Each is a function of a `Change` and an input."""
