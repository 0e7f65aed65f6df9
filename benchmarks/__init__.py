"""Measures adktrace, and its peers in the same run. Start it with `make bench`."""
