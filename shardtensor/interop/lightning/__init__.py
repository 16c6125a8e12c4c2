"""Lightning's `Trainer`: a strategy, and its checkpoints."""
