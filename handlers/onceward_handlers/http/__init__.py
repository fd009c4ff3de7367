"""REST calls that are declared in YAML."""
