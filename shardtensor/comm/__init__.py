"""Everything that passes between ranks: agreement, tensor data, and the record of it."""
