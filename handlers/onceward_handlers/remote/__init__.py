"""Effects that live in another process, in any language."""
