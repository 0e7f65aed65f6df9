"""The demo: a shop's customer support application that sends its spans to a sidecar."""
