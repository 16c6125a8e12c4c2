"""`shardtensor inspect` tells a whole checkpoint from a damaged one, and from none."""

import json
import os
import shutil
import tracemalloc
from unittest import mock

import fsspec
import pytest
import ranks
import torch
import torch.distributed.checkpoint as dcp
from saved_job import VERSIONS
from torch import nn

import shardtensor
from shardtensor.checkpoint import reader
from shardtensor.cli import main

NAME = "[bold]\x1b[2J:smile:"


def save(folder):
    with shardtensor.init():
        model = nn.ModuleDict({NAME: nn.Linear(1024, 1024)})
    optimizer = torch.optim.SGD(model.parameters())
    shardtensor.save(model, folder, optimizer=optimizer, extra={"step": 3})


@pytest.fixture(params=[2, 1, None])
def saved(request, tmp_path):
    """A folder, and the version of its format."""
    folder = tmp_path / "saved"
    if request.param == 2:
        ranks.run(2, save, folder)
    elif request.param == 1:
        shutil.copytree(VERSIONS[0] / "bare", folder)
    else:
        with pytest.warns(UserWarning, match="single process"):
            dcp.save({"weight": torch.ones(1024, 1024), "step": 3}, checkpoint_id=folder)
    return folder, request.param


def report_of(folder, code, capsys):
    assert main(["inspect", str(folder), "--json"]) == code
    return json.loads(capsys.readouterr().out)


def test_it_lists_what_is_there_as_text(tmp_path, capsys):
    ranks.run(2, save, tmp_path)
    report = report_of(tmp_path, 0, capsys)
    weight = {"key": f"model.{NAME}.weight", "shape": [1024, 1024], "dtype": "float32"}
    assert weight | {"bytes": 4 << 20} in report["tensors"]
    assert (report["ranks"], report["files"]) == (2, 2)
    assert {"model", "optimizer", "extra", "random"} <= set(report["keys"])
    assert main(["inspect", str(tmp_path)]) == 0
    said = capsys.readouterr().out
    for part in ("format version 2", r"[bold]\x1b[2J:smile:.weight", "4 MiB", "extra", "WHOLE"):
        assert part in said


def test_any_format_is_verified_in_bounded_memory_and_behind_a_url(saved, capsys):
    folder, version = saved
    url = f"memory://{folder.parent.name}"
    fsspec.filesystem("memory").put(str(folder), url, recursive=True)
    report = report_of(url, 0, capsys)
    assert (report["format_version"], report["whole"]) == (version, True)
    with mock.patch.object(reader, "BLOCK_BYTES", 1 << 16):
        tracemalloc.start()
        assert main(["inspect", str(folder)]) == 0
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 1 << 20


def test_damage_is_named(saved, capsys):
    folder, _ = saved
    file = max(folder.glob("*.distcp"), key=lambda path: path.stat().st_size)
    contents = bytearray(file.read_bytes())
    # The first byte of a tensor's values, which torch aligns after a header and its padding.
    at = contents.rindex(b"data/0FB") + 8
    contents[at + 2 + int.from_bytes(contents[at : at + 2], "little")] ^= 1
    for harm, sentence in (
        (lambda: file.write_bytes(contents), f"{file.name} is damaged at"),
        (lambda: os.truncate(file, 100), f"{file.name} is truncated"),
        (file.unlink, f"{file.name} is missing"),
        (lambda: (folder / ".metadata").write_bytes(b"\x80"), ".metadata file is damaged"),
    ):
        harm()
        (found,) = report_of(folder, 1, capsys)["damage"]
        assert sentence in found
        assert main(["inspect", str(folder)]) == 1
        assert sentence in capsys.readouterr().out


def test_lost_metadata_is_damage_and_no_checkpoint_is_bad_input(tmp_path, capsys):
    assert main(["inspect", str(tmp_path)]) == 2
    assert "no .metadata" in capsys.readouterr().err
    shutil.copy(next((VERSIONS[0] / "bare").glob("*.distcp")), tmp_path)
    assert not report_of(tmp_path, 1, capsys)["whole"]
