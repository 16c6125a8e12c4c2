"""The shard server: background threads that answer other ranks while this rank's script is busy.

`registry` numbers the shards and retains those that other ranks may read. `server` answers
requests, `client` makes them, and `wire` defines them. `lingering` keeps a rank serving after its
script has ended. See [Note: acting alone] in `comm/rounds.py`.
"""
