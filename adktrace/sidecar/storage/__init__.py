"""The storage protocols (`base`), their backends, and the logic that all backends share."""
