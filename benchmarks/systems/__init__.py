"""One module for each system under test. Each runs as a process of its own."""
