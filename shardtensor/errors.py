"""Every error and warning of the library. `docs/errors.md` has a section for each."""


class ShardError(RuntimeError):
    """The base of every error that shardtensor raises."""


class GatherError(ShardError):
    """An operator needs values from other ranks, and gathers are set to "raise"."""


class MismatchError(ShardError):
    """The ranks reached different operations that need all of them, or built different models."""


class DivergenceError(ShardError):
    """The ranks wrote different things to one sharded tensor."""


class RankTimeoutError(ShardError):
    """Another rank did not come in time."""


class RankLostError(ShardError):
    """Another rank has exited, or the process group is gone."""


class PlacementError(ShardError):
    """A mesh or placement is not supported, or this rank holds no part of the tensor."""


class UnsupportedError(ShardError):
    """The operation has no faithful meaning on a sharded tensor."""


class UsageError(ShardError, ValueError):
    """An argument or a setting is not valid."""


class CheckpointError(ShardError):
    """A checkpoint could not be written, could not be read, or does not fit the model."""


class CheckpointNotFoundError(CheckpointError, FileNotFoundError):
    """There is no checkpoint at all. A damaged one raises a plain `CheckpointError`."""


class GatherWarning(UserWarning):
    """An operator gathered a sharded tensor."""
