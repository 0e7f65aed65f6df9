"""SQLite and PostgreSQL access for the session and memory services."""
