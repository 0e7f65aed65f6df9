"""Session, artifact and memory services."""
