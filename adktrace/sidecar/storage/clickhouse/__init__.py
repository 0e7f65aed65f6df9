"""The ClickHouse backend, which any number of server replicas share. schema_1.sql describes its tables."""
