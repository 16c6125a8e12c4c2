"""The order of the collectives in forward and backward. See [Note: the schedule]."""
