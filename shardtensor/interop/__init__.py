"""The DDP class and `Join`, FSDP2, Hugging Face and Lightning."""
