"""CloudEvents on the wire: decoding, Kafka and files."""
