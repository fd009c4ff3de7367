"""Exit statuses, which mean the same for every command."""

REFUSED = 1
"""Also a bad line, a failed check or a problem that was found."""
WRONG_SETUP = 2
UNFINISHED = 3
"""Something is left to do or to find out."""
UNAVAILABLE = 4
INTERRUPTED = 130
