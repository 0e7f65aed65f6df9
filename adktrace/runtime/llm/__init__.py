"""LlmAgent and its parts: instructions, model calls, output validation and compaction."""
