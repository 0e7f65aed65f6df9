"""Each API's documented wire format.

A response with usage has 100 input tokens (30 read from the cache) and 20 output tokens (8 for reasoning).
"""
