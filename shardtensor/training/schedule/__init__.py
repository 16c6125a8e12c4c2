"""Ordering the collectives of forward and backward.

Start with [Note: the schedule] in `running_pass.py`, which defines this folder's words.
"""
