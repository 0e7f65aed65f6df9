"""The SQLite backend: one writer that commits before it acknowledges, and any number of readers."""
