"""The main module of a process that the script of `shardtensor run` has started. See rank.py."""

import sys

from shardtensor.cli.rank import Job

if __name__ in ("__main__", "__mp_main__"):
    _job = Job.of_parent()
    sys.argv[0] = _job.script
    # Multiprocessing looks for the script's functions among this module's globals.
    globals().update(_job.start(__name__, lambda: None)[0])
