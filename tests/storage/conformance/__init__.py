"""The behaviour that every storage backend must have. These tests use only the protocols in `storage.base`."""
