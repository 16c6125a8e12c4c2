"""Making models sharded, and whole again."""
