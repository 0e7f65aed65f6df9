"""The application on the HTTP port, and its access control."""
