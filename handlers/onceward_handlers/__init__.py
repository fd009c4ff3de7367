"""Ready-made handlers. Each is off until it is configured."""
