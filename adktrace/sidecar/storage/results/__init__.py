"""Query result models. The API serializes them as JSON, and the pages and commands display them."""
