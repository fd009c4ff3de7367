"""One module for each command, named as the command is. Each has a `command`."""
