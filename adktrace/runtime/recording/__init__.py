"""Turn recordings: their file format, their export from a journal, and the masking of their credentials."""
