"""`onceward demo`: the real sidecar and a plain retry loop, at a provider that loses replies."""
