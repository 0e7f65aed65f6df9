"""Checks released data formats and interfaces. These tests import only public names of adktrace."""
