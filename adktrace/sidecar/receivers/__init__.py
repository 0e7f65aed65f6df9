"""The OTLP receivers for gRPC and HTTP, and the request handling that they share."""
