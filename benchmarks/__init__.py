"""Onceward beside its peers, on real servers. `scripts/bench` runs it."""
