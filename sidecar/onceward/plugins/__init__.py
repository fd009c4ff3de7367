"""What handler authors write, and how the sidecar finds it."""
