"""The adktrace command."""
