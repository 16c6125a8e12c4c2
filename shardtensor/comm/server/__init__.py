"""The shard server, which speaks for a rank while its script is elsewhere.

`shelf` numbers the shards and keeps them for other ranks, `server` answers requests, `client` makes
them, and `lingering` keeps a rank there after its script has ended. See [Note: acting alone].
"""
