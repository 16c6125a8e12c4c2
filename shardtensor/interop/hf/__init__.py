"""Hugging Face transformers. The public names are in `shardtensor.hf`."""
