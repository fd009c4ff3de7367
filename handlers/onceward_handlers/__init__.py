"""Ready-made handlers. Each is off until it is configured, and none has a Python API."""
