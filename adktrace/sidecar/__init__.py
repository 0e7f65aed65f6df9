"""The process that receives, stores, measures, forwards and displays spans."""
