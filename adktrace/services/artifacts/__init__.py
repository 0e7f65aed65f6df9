"""Storage of versioned artifacts."""
