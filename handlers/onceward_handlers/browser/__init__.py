"""Web forms, submitted once by a real browser."""
