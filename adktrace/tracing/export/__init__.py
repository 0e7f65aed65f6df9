"""The built-in exporter, which encodes each span when it ends and sends batches from a thread."""
