"""Caches, buckets, full disks and empty folders: a load never takes one state for another."""

import asyncio
import builtins
import collections
import contextlib
import errno
import os
import pickle
import uuid
from unittest import mock

import pytest
import ranks
import torch
import torch.distributed as dist
from fsspec.implementations.local import LocalFileSystem
from places import client_of, reach
from ranks import on_ranks
from saved_job import make, save_seed, seed_in
from torch import nn

import shardtensor
from shardtensor import CheckpointError, CheckpointNotFoundError
from shardtensor.checkpoint import finding, locations, values
from shardtensor.checkpoint.locations import Folder


def save_and_load_behind_caches(place):
    url = place[0] if "://" in place[0] else f"file://{place[0]}"
    inside = f"dir://{url.rpartition('/')[2]}::simplecache::{url.rpartition('/')[0]}"
    for seed, cached in enumerate([f"simplecache::{url}", f"filecache::{url}", inside]):
        for turn in (seed, (seed + 1) % 3):
            save_seed(turn, (cached, place[1]))
            assert seed_in((cached, place[1])) == seed_in(place) == turn


def test_a_name_that_is_written_again_is_not_read_from_a_cache(place):
    ranks.run(2, save_and_load_behind_caches, place)


def save_to_no_bucket(url, variables):
    with pytest.raises(CheckpointError, match=r"the bucket \w+ does not exist.*create it"):
        save_seed(0, (url, variables))
    error = error_in((url, variables))  # starting afresh would only put that off
    assert type(error) is CheckpointError and "does not exist" in str(error)


@pytest.mark.parametrize(
    "url", ["s3://{}/run", "s3://{}", "s3:///{}/run", "simplecache::s3://{}/a/b"]
)
def test_a_save_creates_no_bucket(url, server):
    bucket = uuid.uuid4().hex
    ranks.run(2, save_to_no_bucket, url.format(bucket), server)
    assert bucket not in client_of(server).ls("", refresh=True)


def error_in(place):
    with pytest.raises(CheckpointError) as report:
        shardtensor.load(make("sharded", 0)[0], reach(place))
    return report.value


def kind_in(place):
    return type(error_in(place))


def test_there_is_no_checkpoint_until_a_first_save_has_finished(place):
    assert ranks.run(2, kind_in, place) == [CheckpointNotFoundError] * 2
    for _ in range(2):  # with its data written; the second clears away the first's
        ranks.run_doomed(1, die_before_the_commit, place)
        errors = ranks.run(2, error_in, place)
        assert all(isinstance(e, FileNotFoundError) and "has finished" in str(e) for e in errors)
    ranks.run(2, save_seed, 1, place)
    ranks.run(1, remove, place, ".metadata")
    assert ranks.run(2, kind_in, place) == [CheckpointError] * 2
    ranks.run_doomed(1, die_before_the_commit, place)  # that does not hide the loss
    assert ranks.run(2, kind_in, place) == [CheckpointError] * 2


def die_before_the_commit(place):
    with mock.patch.object(Folder, "replace", lambda *_: os._exit(1)):
        save_seed(0, place)


def remove(place, name):
    assert Folder(reach(place)).remove(name)


def test_a_first_save_that_is_killed_while_it_clears_up_leaves_no_checkpoint(tmp_path):
    ranks.run_doomed(1, die_before_the_commit, (str(tmp_path), {}))
    for marker in tmp_path.glob(".*." + "?" * 16):
        marker.unlink()
    assert list(tmp_path.glob("*.distcp"))
    assert ranks.run(2, kind_in, (str(tmp_path), {})) == [CheckpointNotFoundError] * 2


@on_ranks(2)
def test_what_may_be_a_checkpoint_is_never_taken_for_none(tmp_path):
    for name in ("runs/step-5", "jobs/7/checkpoints/last", "linked", "lost", "0/only", "old/1"):
        save_seed(0, (str(tmp_path / name), {}))
    if dist.get_rank() == 0:
        next((tmp_path / "lost").glob("*.distcp")).unlink()
        (tmp_path / "old" / "1" / ".metadata").unlink()
        (tmp_path / "latest").symlink_to(tmp_path / "unmounted")
        (tmp_path / "linked" / ".metadata").unlink()
        (tmp_path / "linked" / ".metadata").symlink_to(tmp_path / "unmounted")
        for name in ("hub/5/model.safetensors", "logs/events.txt", "1/notes.txt"):
            (tmp_path / name).parent.mkdir(parents=True)
            (tmp_path / name).touch()
        (tmp_path / "logs" / "loop").symlink_to(tmp_path / "logs")
        (tmp_path / "logs" / "workspace" / ".metadata").mkdir(parents=True)
    dist.barrier()
    assert kind_in((tmp_path / "logs", {})) is CheckpointNotFoundError
    with mock.patch.object(locations, "CACHE_SECONDS", 0), pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path / str(dist.get_rank()))
        for path, message in {
            tmp_path / "runs": "step-5 looks like",
            tmp_path / "jobs": "7/checkpoints/last looks like",
            tmp_path / "linked": "a link to a file that does not exist",
            tmp_path / "old": "its 1 looks like",
            tmp_path / "hub": "its 5/model.safetensors looks like",
            tmp_path / "hub" / "5": "its model.safetensors looks like",
            tmp_path / "hub" / "5" / "model.safetensors": "not a folder",
            tmp_path / "latest" / "run": "broken link",
            tmp_path / "lost": "is missing",
            "only": "only some have found one",
        }.items():
            error = error_in((path, {}))
            assert type(error) is CheckpointError and message in str(error)
    copy = pickle.loads(pickle.dumps(error_in((tmp_path / "none", {}))))
    assert "there is no .metadata" in str(copy)


@on_ranks(2)
def test_a_search_that_stops_early_does_not_say_that_there_is_no_checkpoint(tmp_path):
    for number in range(200):
        (tmp_path / f"samples-{number}").mkdir(exist_ok=True)
    assert kind_in((tmp_path, {})) is CheckpointNotFoundError
    save_seed(0, (tmp_path / "checkpoint", {}))  # the last to be searched
    assert "checkpoint looks like" in str(error_in((tmp_path, {})))
    with mock.patch.object(finding, "_MOST_SUBFOLDERS", 200):
        error = error_in((tmp_path, {}))
    assert type(error) is CheckpointError and "too many subfolders" in str(error)


@on_ranks(2)
def test_the_search_for_a_checkpoint_follows_links(tmp_path):
    save_seed(0, (tmp_path / "volume/step-1", {}))
    links = {"linked/steps": "../volume", "broken/logs/latest": "../../gone", "circle/up": "."}
    if dist.get_rank() == 0:
        for name, target in links.items():
            (tmp_path / name).parent.mkdir(parents=True)
            (tmp_path / name).symlink_to(target)
    dist.barrier()
    assert "steps/step-1 looks like" in str(error_in((tmp_path / "linked", {})))
    assert "logs/latest is a broken link" in str(error_in((tmp_path / "broken", {})))
    kinds = [kind_in((tmp_path / name, {})) for name in ("linked", "broken", "circle")]
    assert kinds == [CheckpointError, CheckpointError, CheckpointNotFoundError]


@on_ranks(2)
def test_a_link_to_a_file_is_no_subfolder_and_counts_by_the_name_of_its_target(tmp_path):
    if dist.get_rank() == 0:
        for folder, target in (("images", "cat.png"), ("run", "model.pt")):
            (tmp_path / target).touch()
            (tmp_path / folder).mkdir()
            (tmp_path / folder / "best").symlink_to(tmp_path / target)
    dist.barrier()
    assert not list(Folder(tmp_path / "images").subfolders())
    assert kind_in((tmp_path / "images", {})) is CheckpointNotFoundError
    assert "its best looks like" in str(error_in((tmp_path / "run", {})))


@on_ranks(2)
def test_weights_are_told_from_other_files_by_their_names(tmp_path):
    weights = "checkpoint.tar", "weights.bin", "model.pkl", "q4.gguf", "flax_model.msgpack"
    weights += "BEST.PT", "ckpt_10.tar"
    for name in (*weights, "train.bin", "meta.pkl", "code.tar"):
        (folder := tmp_path / name).mkdir(exist_ok=True)
        (folder / name).touch()
        expected = CheckpointError if name in weights else CheckpointNotFoundError
        assert kind_in((folder, {})) is expected, name


@on_ranks(2)
def test_a_path_may_lead_up_from_a_link(tmp_path):
    for seed, name in enumerate(["volume/run", "earlier"]):  # a release took `link/..` for `.`
        save_seed(seed, (tmp_path / name, {}))
    if dist.get_rank() == 0:
        (tmp_path / "volume" / "code").mkdir()
        (tmp_path / "link").symlink_to(tmp_path / "volume" / "code")
    dist.barrier()
    assert [seed_in((tmp_path / "link/.." / name, {})) for name in ("run", "earlier")] == [0, 1]


@on_ranks(2)
def test_a_dtensor_that_would_be_pickled_is_refused(tmp_path):
    model, _ = make("fsdp2", 0)
    weight = model[0].weight.detach()
    carrier = torch.zeros(1)
    carrier.average = weight
    for extra in (weight, {"a": [collections.OrderedDict(b=weight)]}, {weight}, carrier):
        with pytest.raises(CheckpointError, match=r"`extra` holds a DTensor.*full_tensor"):
            shardtensor.save(model, tmp_path, extra=extra)
    assert not list(tmp_path.iterdir())
    sharded = make("sharded", 0)[0][0].weight.detach()
    shardtensor.save(model, tmp_path, extra=[sharded, weight.full_tensor()])
    assert all(torch.equal(got, weight.full_tensor()) for got in shardtensor.load(model, tmp_path))

    with mock.patch.object(values, "DTensor", type("Nothing", (), {})):  # as earlier releases did
        shardtensor.save(model, tmp_path, extra={"average": weight})
    with pytest.warns(UserWarning, match="only the first rank's part"):
        shardtensor.load(model, tmp_path)


class Filling:
    """A file on a disk that has room for so many bytes, and again after one failure."""

    def __init__(self, stream, room):
        self.stream, self.room = stream, room

    def __getattr__(self, name):
        return getattr(self.stream, name)

    def write(self, data):
        self.room -= len(data)
        if self.room < 0 <= self.room + len(data):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return self.stream.write(data)


@on_ranks(2)
def test_a_full_disk_is_named_wherever_in_a_record_it_strikes(tmp_path):
    with shardtensor.init():
        model = nn.Linear(64, 64, bias=False)
    create = Folder.create

    @contextlib.contextmanager
    def filling(folder, name):
        with create(folder, name) as stream:
            yield Filling(stream, room) if name.startswith("__1") else stream

    with mock.patch.object(Folder, "create", filling):
        for room in range(0, 15_000, 900):  # noqa: B007 (`filling` reads it)
            with pytest.raises(CheckpointError, match=f"rank 1.*{os.strerror(errno.ENOSPC)}"):
                shardtensor.save(model, tmp_path)


@contextlib.contextmanager
def stale_listing(entries):
    """NFS may answer a listing or a `stat` from its cache, but never the opening of a file."""

    def info(system, path, **_):
        if os.path.isdir(path):
            return {"name": path, "size": 0, "type": "directory"}
        for entry in (entry for entry in entries if entry["name"] == path):
            return entry
        raise FileNotFoundError(path)

    with mock.patch.multiple(LocalFileSystem, ls=lambda *_, **__: entries, info=info):
        yield


@contextlib.contextmanager
def remembered_as_missing(ending, times):
    """NFS may also remember for a while that a name was missing."""
    real = builtins.open

    def cached(path, *args, **kwargs):
        nonlocal times
        if str(path).endswith(ending) and (times := times - 1) >= 0:
            raise FileNotFoundError(path)
        return real(path, *args, **kwargs)

    with mock.patch.object(builtins, "open", cached):
        yield


@on_ranks(2)
def test_stale_listings_and_sizes_lose_no_save(tmp_path):
    place = str(tmp_path), {}
    with stale_listing([]):
        save_seed(1, place)
        assert seed_in(place) == 1
    with stale_listing([e | {"size": 0} for e in LocalFileSystem().ls(tmp_path, detail=True)]):
        assert seed_in(place) == 1


@on_ranks(2)
def test_a_rank_waits_for_what_its_host_remembers_as_missing(tmp_path):
    place, times = (str(tmp_path), {}), 2 * dist.get_rank()
    with remembered_as_missing(".distcp", times):
        save_seed(1, place)
    with remembered_as_missing(".metadata", times):
        assert seed_in(place) == 1
    with remembered_as_missing(".metadata", 2):  # but the listing has it
        assert seed_in(place) == 1


@on_ranks(1)
def test_a_stale_marker_does_not_doom_the_save_that_it_belonged_to(tmp_path):
    save_seed(1, (str(tmp_path), {}))
    save_id = next(tmp_path.glob("*.distcp")).name.split(".")[1]
    entries = LocalFileSystem().ls(tmp_path, detail=True)
    entries.append({"name": f"{tmp_path}/.writing.{save_id}", "size": 1, "type": "file"})
    with (
        stale_listing([e for e in entries if not e["name"].endswith(".metadata")]),
        remembered_as_missing(".metadata", 99),
        mock.patch.object(Folder, "replace", side_effect=OSError),
        pytest.raises(CheckpointError, match="intact"),
    ):
        save_seed(2, (str(tmp_path), {}))
    assert seed_in((str(tmp_path), {})) == 1


@on_ranks(2)
def test_an_extra_that_contains_itself_comes_back(tmp_path):
    (extra := [1]).append(extra)
    with shardtensor.init():
        model = torch.nn.Linear(2, 2)
    shardtensor.save(model, tmp_path, extra=extra)
    loaded = shardtensor.load(model, tmp_path)
    assert loaded[0] == 1 and loaded[1] is loaded


def with_a_slow_copy(url, variables):
    """A simulation of Azure: a copy is only started, and needs its source until it is done."""
    save_seed(0, (url, variables))
    kind, copies, removals = type(Folder(url)._system), [], []
    copy, call = kind._copy_basic, kind._call_s3

    async def copy_later(*args, **kwargs):
        await asyncio.sleep(0.5)
        await copy(*args, **kwargs)

    async def start_copy(*args, **kwargs):
        copies.append(asyncio.create_task(copy_later(*args, **kwargs)))

    async def noting(system, method, *args, **kwargs):
        removals.extend([str(kwargs)] if "delete" in method else [])
        return await call(system, method, *args, **kwargs)

    with mock.patch.multiple(kind, _copy_basic=start_copy, _call_s3=noting):
        save_seed(1, (url, variables))
    assert seed_in((url, variables)) == 1
    return len(copies), sum("distcp" in removal for removal in removals)


def test_a_save_waits_for_the_stores_copy_and_removes_old_files_in_one_request(server):
    client_of(server).mkdir(bucket := uuid.uuid4().hex)
    assert ranks.run(3, with_a_slow_copy, f"s3://{bucket}/run", server)[0] == (1, 1)


@pytest.mark.parametrize(
    ("answer", "listing"), [(FileNotFoundError(), []), (OSError("Forbidden: b/a"), OSError())]
)
def test_a_bucket_that_the_role_may_not_see_is_not_missing(answer, listing):
    """The answers are those in gcsfs's source."""
    folder = Folder("memory://run")
    folder._bucket, folder._system = "a", mock.Mock()
    folder._system.info.side_effect, folder._system.ls.side_effect = answer, [listing]
    folder.require_bucket()
    folder._system.info.side_effect = folder._system.ls.side_effect = FileNotFoundError()
    with pytest.raises(CheckpointError, match="does not exist"):
        folder.require_bucket()
