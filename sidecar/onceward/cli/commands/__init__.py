"""The commands, by subject. The table in `cli/main.py` says which module holds each."""
