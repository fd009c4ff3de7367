"""A sidecar process: the runtime, joined to its servers as the settings say."""
