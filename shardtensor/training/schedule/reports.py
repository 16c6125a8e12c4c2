"""The messages that ranks exchange during a pass. See [Note: the schedule] in `running_pass.py`."""

from typing import Any, NamedTuple

from shardtensor.training.schedule.collective_order import Key, merge_paths


class Status(NamedTuple):
    """What one or more ranks have come to a meeting for."""

    # Transfers that the rest of the list lacks.
    requests: frozenset[Key] = frozenset()
    # Whether a rank will find what it needs further on in the list.
    goes_on: bool = False
    # Whether a rank needs a meeting for something else, such as the sum of a parameter.
    interrupts: bool = False
    # Hashes of the `Report`s of the ranks that are done: one, or two if they differ.
    reports: frozenset[int] = frozenset()

    def merge(self, other: "Status") -> "Status":
        return Status(
            self.requests | other.requests,
            self.goes_on or other.goes_on,
            self.interrupts or other.interrupts,
            first_two(self.reports | other.reports),
        )


class Report(NamedTuple):
    """What one or more ranks have done in a pass."""

    # The transfers that the ranks needed, in order.
    path: tuple[Key, ...]
    # Hashes of the ranks' paths. We keep at most two: enough to tell that they differ.
    digests: frozenset[int]
    # A bit for each position in the list: whether a rank needed that transfer, and whether a rank
    # sent its shards after a write that the ranks had not compared.
    wanted: int
    changed: int
    notes: frozenset[tuple[Key, Any]]
    has_failed: bool

    def merge(self, other: "Report") -> "Report":
        return Report(
            merge_paths(self.path, other.path),
            first_two(self.digests | other.digests),
            self.wanted | other.wanted,
            self.changed | other.changed,
            self.notes | other.notes,
            self.has_failed or other.has_failed,
        )


def same(low: Any, high: Any) -> Any:
    return low if low == high else None


def first_two(values: frozenset[Any]) -> frozenset[Any]:
    return frozenset(sorted(values)[:2])
