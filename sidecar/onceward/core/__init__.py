"""Identities, records, the transition table and the rules. Nothing here does I/O."""
