"""Semantic conventions: span attribute names, and the records that are parsed from them."""
