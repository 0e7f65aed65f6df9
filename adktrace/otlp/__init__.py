"""The OTLP wire format: messages, codecs and client transports."""
