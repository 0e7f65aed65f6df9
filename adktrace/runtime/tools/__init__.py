"""The tool protocols, their implementations, and the execution of tool calls."""
