"""What a tensor will hold, and evaluating any part of it. Nothing here knows of ranks.

[Note: deferred contents]
A rank can afford only its share of a weight, and more than half of the values that a typical model
draws are overwritten before anyone reads them. So a new tensor has no memory, only a log of the
writes to it, each described in terms of the whole tensor; a write of everything empties the log.
Any part can be computed from that log later, on any rank, in any layout.

So a storage stays deferred only while its log has every write, also those to other ranks' parts.
An operator that fills a storage fills it on all ranks, even on one that it gives nothing to do.
"""
