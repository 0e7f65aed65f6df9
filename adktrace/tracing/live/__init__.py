"""Reports open steps from a background thread."""
