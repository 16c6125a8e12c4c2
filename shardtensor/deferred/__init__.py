"""A tensor's values as a log of writes, and computing any part. Nothing here knows of ranks.

[Note: deferred contents]
A rank can afford only its share of a weight, and more than half of the values that a typical model
draws are overwritten before anyone reads them. So a new tensor has no memory, only its contents: a
log of the writes to it, each described in terms of the whole tensor. A write to all elements
empties the log. Any part can be computed from the log later, on any rank, in any layout.

A storage can therefore stay deferred only while its log has every write, including those to other
ranks' shards. An operator that forces a storage into memory does so on all ranks, even on a rank
whose shard it does not touch.
"""
