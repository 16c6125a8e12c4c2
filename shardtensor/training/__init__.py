"""The fast training path: `wrap()`."""
