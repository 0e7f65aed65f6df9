"""The debugger: a JSON API over the stored traces, and HTML pages that present the same results."""
