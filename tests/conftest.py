import gc
import os
import threading

import hypothesis
import pytest
import ranks
from places import place, server  # noqa: F401 (fixtures)
from simulated_device import extension

os.environ.setdefault("SHARDTENSOR_TIMEOUT", "120")
# On CPUs with bfloat16, oneDNN keeps a kernel for each shape, which tests of memory would count.
os.environ.update(ONEDNN_PRIMITIVE_CACHE_CAPACITY="0", LRU_CACHE_CAPACITY="1")


def pytest_addoption(parser):
    parser.addoption(
        "--thorough",
        action="store_true",
        help="all of torch's operator suite, long property tests, and the cases marked `thorough`",
    )
    parser.addoption(
        "--device",
        choices=["sim", "cuda"],
        default="sim",
        help="the accelerator that tests run on: the simulated one (the default), or a GPU",
    )
    parser.addoption("--model", help="a real model for the fine-tuning job, in place of a tiny one")


def pytest_configure(config):
    ranks.accelerator = config.getoption("--device")
    is_thorough = config.getoption("--thorough")
    hypothesis.settings.register_profile(
        "ranks",
        max_examples=1500 if is_thorough else 24,
        derandomize=not is_thorough,
        deadline=None,
        database=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    hypothesis.settings.load_profile("ranks")


def pytest_sessionstart():
    if ranks.accelerator == "sim":  # the first time takes half a minute, beside the first tests
        threading.Thread(target=extension.build, daemon=True).start()


def pytest_make_collect_report(collector):
    # Pytest captures output while it collects a file. Ranks that descend from a process started
    # then write to the same capture, so their output is shown with a test that fails.
    if isinstance(collector, pytest.File):
        ranks.start_forking_process()


def pytest_collection_finish():
    gc.freeze()  # what has been imported stays, and walking through it takes long


def pytest_collection_modifyitems(config, items):
    if config.getoption("--thorough"):
        for item in items:
            item.add_marker(pytest.mark.timeout(3600))
    else:
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("thorough")])
        items[:] = [item for item in items if not item.get_closest_marker("thorough")]


def pytest_runtest_teardown():
    ranks.close_crowded_worlds()


def pytest_sessionfinish():
    ranks.close_worlds()
