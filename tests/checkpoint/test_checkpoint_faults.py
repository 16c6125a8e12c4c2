"""Kills, damage, rivals and background saves: the folder always holds a whole checkpoint."""

import contextlib
import errno
import os
import random
import resource
import signal
import threading
from unittest import mock

import fsspec
import pytest
import ranks
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from places import reach
from ranks import on_every_device, on_ranks
from saved_job import make, save_seed, seed_in, train
from twins import assert_same_bits, assert_same_state

import scripts
import shardtensor
from shardtensor import CheckpointError
from shardtensor.checkpoint import locations
from shardtensor.checkpoint.locations import Folder


def files_in(place):
    system, path = fsspec.url_to_fs(reach(place))
    return system.ls(path, refresh=True)


@contextlib.contextmanager
def before_each(methods, callback):
    """Have `callback` called ahead of these steps with a folder's files."""

    def preceded(method):
        return lambda *args, **kwargs: (callback(), method(*args, **kwargs))[1]

    with contextlib.ExitStack() as stack:
        for name in methods:
            stack.enter_context(mock.patch.object(Folder, name, preceded(getattr(Folder, name))))
        yield


def die_while_saving(place, victim, countdown, in_background):
    def count():
        nonlocal countdown
        if dist.get_rank() == victim and (countdown := countdown - 1) == 0:
            os.kill(os.getpid(), signal.SIGKILL)

    with before_each(("create", "make_durable", "replace", "remove", "remove_all"), count):
        try:
            save_seed(1, place, in_background)
        except shardtensor.RankLostError:
            return "raised"


@pytest.mark.parametrize(
    ("place", "in_background"), [("disk", False), ("disk", True), ("s3", False)], indirect=["place"]
)
def test_a_rank_that_dies_at_any_point_of_a_save_leaves_a_whole_checkpoint(
    place, in_background, request
):
    seeds, stride = [], 2 if place[1] and not request.config.getoption("--thorough") else 1
    for victim in (1, 0):
        for countdown in range(1, 50, stride):
            ranks.run(2, save_seed, 0, place)
            assert len(ranks.run(1, files_in, place)[0]) == 3  # the last one's leftovers are gone
            outcomes = ranks.run_doomed(
                2, die_while_saving, place, victim, countdown, in_background
            )
            if outcomes[victim][0] == "ok":
                break
            assert outcomes[1 - victim] == ("ok", "raised")
            seeds += ranks.run(1, seed_in, place)
    assert seeds == sorted(seeds)
    assert seeds.count(0) > 5 // stride
    assert 1 in seeds


def save_beside_a_rival(place, countdown, rivals_countdown):
    """Another job begins at one of our steps, and is overtaken by us at one of its own."""
    outcomes, our_turn, its_turn = {}, threading.Event(), threading.Event()
    models = {seed: make("plain", seed)[0] for seed in (1, 2)}
    left = {1: countdown, 2: rivals_countdown}

    def job(seed):
        try:
            shardtensor.save(models[seed], reach(place))
            outcomes[seed] = "saved"
        except CheckpointError as error:
            outcomes[seed] = str(error)
        (its_turn if seed == 1 else our_turn).set()

    rival = threading.Thread(target=job, args=(2,))

    def count():
        seed = 2 if threading.current_thread() is rival else 1
        left[seed] -= 1
        if left[seed] == 0:
            rival.start() if seed == 1 else our_turn.set()
            (our_turn if seed == 1 else its_turn).wait()

    with before_each(("create", "replace", "remove", "remove_all", "has", "read", "sizes"), count):
        job(1)
        if rival.ident:
            rival.join()
    return outcomes, seed_in(place), left


def race(place, own_stride, stride):
    # Without a process group, two threads are two jobs.
    dist.destroy_process_group()
    refusals = 0
    for countdown in range(1, 99, own_stride):
        for rivals_countdown in range(1 + countdown % stride, 99, stride):
            outcomes, seed, left = save_beside_a_rival(place, countdown, rivals_countdown)
            assert outcomes[seed] == "saved"
            assert all(o == "saved" or "another job" in o for o in outcomes.values()), outcomes
            refusals += len(set(outcomes.values())) > 1
            if left[2] > 0:
                break
        if left[1] > 0:
            return refusals


def test_of_two_jobs_that_save_at_once_one_leaves_a_whole_checkpoint(place, request):
    strides = (1, 1) if request.config.getoption("--thorough") else (2, 29) if place[1] else (1, 3)
    [(status, refusals)] = ranks.run_doomed(1, race, place, *strides)
    assert status == "ok", refusals
    assert refusals > 2


def save_to_a_full_disk(place, in_background):
    if dist.get_rank() == 1:
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
    with pytest.raises(CheckpointError, match=rf"on rank 1.*{os.strerror(errno.EFBIG)}.*intact"):
        save_seed(1, place, in_background)


@pytest.mark.parametrize("in_background", [False, True])
def test_a_full_disk_is_an_error_on_every_rank(in_background, tmp_path):
    place = str(tmp_path), {}
    ranks.run(3, save_seed, 0, place)
    assert ranks.run_doomed(3, save_to_a_full_disk, place, in_background) == [("ok", None)] * 3
    assert ranks.run(1, seed_in, place) == [0]
    assert len(files_in(place)) == 4


@on_ranks(2)
def test_ranks_that_do_not_share_the_folder_are_refused(tmp_path):
    save_seed(0, (str(tmp_path / "0"), {}))
    (own := tmp_path / str(dist.get_rank())).mkdir(exist_ok=True)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(CheckpointError, match="they share"):
        patch.chdir(own)
        save_seed(1, (".", {}))
    assert seed_in((str(tmp_path / "0"), {})) == 0


@on_ranks(2)
def test_a_flipped_bit_is_an_error_that_names_the_file(tmp_path):
    model, optimizer = make("sharded", 0)
    train(model, optimizer, range(1))
    shardtensor.save(model, tmp_path, optimizer=optimizer, extra={"step": 1})
    chance, changed = random.Random(0), set()

    def flip(file, at, bit):
        if dist.get_rank() == 0:
            contents = bytearray(file.read_bytes())
            contents[at] ^= bit
            file.write_bytes(contents)
        dist.barrier()

    sizes = {file: file.stat().st_size for file in sorted(tmp_path.iterdir())}
    dist.barrier()
    for file, size in sizes.items():
        for at in (0, size - 1, size - 40, *chance.sample(range(size), 20)):
            flip(file, at, bit := 1 << chance.randrange(8))
            other, fresh = make("sharded", 1)
            with pytest.raises(CheckpointError, match=f"{file.name}.* is damaged") as report:
                shardtensor.load(other, tmp_path, optimizer=fresh)
            changed.add(is_changed := "partly overwritten" in str(report.value))
            assert not fresh.state
            if not is_changed:
                assert_same_state(other, make("plain", 1)[0])
            flip(file, at, bit)
    assert changed == {False, True}
    shardtensor.load(other, tmp_path, optimizer=fresh)
    assert_same_state(other, model)


@on_every_device(1, 3)
def test_a_background_save_holds_the_values_of_its_moment(tmp_path):
    model, optimizer = make("sharded", 0)
    train(shardtensor.wrap(model), optimizer, range(2))
    before, extra = shardtensor.full_state_dict(model), {"steps": [2]}
    may_write, create = threading.Event(), Folder.create

    def late(folder, name):
        assert not name.endswith(".distcp") or may_write.wait(60)
        return create(folder, name)

    with mock.patch.object(Folder, "create", late):
        first = shardtensor.async_save(model, tmp_path / "a", optimizer=optimizer, extra=extra)
        extra["steps"].append(5)
        expected = train(model, optimizer, range(2, 5))
        assert not first.done()
        threading.Timer(0.3, may_write.set).start()
        second = shardtensor.async_save(model, tmp_path / "b")
        assert first.done()
    other, fresh = make("sharded", 1)
    assert shardtensor.load(other, tmp_path / "a", optimizer=fresh) == {"steps": [2]}
    assert second.done()
    for name, value in other.state_dict().items():
        assert_same_bits(value, before[name])
    assert train(shardtensor.wrap(other), fresh, range(2, 5)) == expected


SCRIPT = """
import sys, time, torch, shardtensor
from saved_job import make
from shardtensor.checkpoint.locations import Folder

create = Folder.create
Folder.create = lambda *args: (time.sleep(0.2), create(*args))[1]
future = shardtensor.async_save(make("sharded", 1)[0], sys.argv[1])
assert not future.done()
future.add_done_callback(lambda _: (time.sleep(1), print("called back")))
torch.distributed.destroy_process_group()
"""


def test_the_end_of_a_script_waits_for_its_background_save(place, tmp_path_factory):
    script = tmp_path_factory.mktemp("script") / "job.py"
    script.write_text(SCRIPT)
    outputs = scripts.finish(scripts.start(2, script, place[0], variables=place[1]))
    assert all("called back" in output for output in outputs)
    assert ranks.run(1, seed_in, place) == [1]


@on_ranks(1)
def test_every_file_is_on_the_disk_before_the_save_takes_effect(tmp_path):
    synced, fsync, replace = set(), os.fsync, os.replace

    def check_then_replace(source, target):
        files = [file for file in tmp_path.iterdir() if not file.name.startswith(".writing")]
        assert len(files) == 2 and {file.stat().st_ino for file in files} <= synced
        replace(source, target)

    with (
        mock.patch.object(os, "fsync", lambda fd: (synced.add(os.fstat(fd).st_ino), fsync(fd))),
        mock.patch.object(os, "replace", check_then_replace),
    ):
        shardtensor.save(make("sharded", 0)[0], tmp_path)
    assert (tmp_path / ".metadata").exists()


@on_ranks(2)
def test_ranks_that_find_different_checkpoints_load_neither(tmp_path):
    for seed in range(2):
        shardtensor.save(make("sharded", seed)[0], tmp_path / str(seed))
    model, _ = make("sharded", 2)
    with (
        pytest.MonkeyPatch.context() as patch,
        pytest.raises(CheckpointError, match="different checkpoints"),
    ):
        patch.chdir(tmp_path / str(dist.get_rank()))
        patch.setattr(locations, "CACHE_SECONDS", 0)
        shardtensor.load(model, ".")
    assert_same_state(model, make("plain", 2)[0])


@on_ranks(2)
def test_a_checkpoint_that_lacks_a_ranks_part_is_refused(tmp_path):
    model, _ = make("sharded", 0)
    if dist.get_rank() == 0:
        own = model[0].weight.detach().to_dtensor()
        with pytest.warns(UserWarning, match="single process"):
            dcp.save({"model": {"weight": own}}, checkpoint_id=tmp_path, no_dist=True)
    dist.barrier()
    with pytest.raises(CheckpointError, match=r"only a part of model\.weight"):
        shardtensor.load(model[0], tmp_path, strict=False)


FORKS = (
    "import multiprocessing; child = multiprocessing.get_context('fork').Process(); child.start(); "
    "child.join(); assert child.exitcode == 0"
)
FAILS_IN_THE_BACKGROUND = """
import atexit, contextlib, errno, sys, torch, shardtensor
from unittest import mock
from shardtensor.checkpoint.locations import Folder

atexit.register(print, "the script's own handler has run")
with shardtensor.init():
    model, other = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
with mock.patch.object(Folder, "make_durable", side_effect=OSError(errno.ENOSPC, "full")):
    future = shardtensor.async_save(model, sys.argv[1] + "/first")
    while not future.done():
        pass
"""


@pytest.mark.parametrize(
    ("afterwards", "code"),
    [
        ("sys.exit(0)", 1),
        ("shardtensor.async_save(other, sys.argv[1] + '/other')", 1),
        ("shardtensor.async_save(model, sys.argv[1] + '/second')", 0),
        ("with contextlib.suppress(shardtensor.CheckpointError): future.result()", 0),
        (FORKS + "; future.exception()", 0),
    ],
)
def test_a_script_fails_if_it_has_not_heard_that_its_last_save_did(afterwards, code, tmp_path):
    (script := tmp_path / "job.py").write_text(FAILS_IN_THE_BACKGROUND + afterwards)
    for output in scripts.finish(scripts.start(2, script, tmp_path), code):
        assert "own handler has run" in output and ("exit code is 1" in output) == bool(code)
