"""Communication between ranks: checking that they agree, moving tensor data, and tracing it."""
