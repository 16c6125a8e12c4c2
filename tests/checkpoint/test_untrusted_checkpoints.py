"""Folders that others have written: none runs code, and none loads damaged in silence."""

import argparse
import os
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint._extension import ZStandard

import shardtensor
from shardtensor import CheckpointError
from shardtensor.checkpoint import metadata
from shardtensor.cli import main

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def save_with_torch(folder, **options):
    model = nn.Linear(8, 8)
    writer = dcp.FileSystemWriter(folder, **options)
    dcp.save({"model": model.state_dict()}, storage_writer=writer, no_dist=True)
    return model


@pytest.mark.parametrize("name", ["os\nmkdir", "torch\nos.mkdir", "torch.serialization\nos.mkdir"])
def test_metadata_runs_no_code(name, tmp_path, capsys):
    marker = tmp_path / "marker"
    (tmp_path / ".metadata").write_bytes(b"\x80\x04" + f"c{name}\n(V{marker}\ntR.".encode())
    with pytest.raises(CheckpointError, match=r"mkdir.*add_safe_globals"):
        shardtensor.load(nn.Linear(8, 8), tmp_path)
    assert (
        main(["inspect", str(tmp_path)])
        == main(["export", str(tmp_path), str(tmp_path / "o")])
        == 2
    )
    assert capsys.readouterr().err.count("mkdir") == 2 and not marker.exists()
    pickle.loads((tmp_path / ".metadata").read_bytes())
    assert marker.exists()


def test_a_class_that_the_user_allows_is_read(tmp_path):
    saved, model = save_with_torch(tmp_path), nn.Linear(8, 8)
    table = pickle.loads((file := tmp_path / ".metadata").read_bytes())
    table.options = argparse.Namespace(rate=1)
    file.write_bytes(pickle.dumps(table))
    with pytest.raises(CheckpointError, match=r"argparse.Namespace"):
        shardtensor.load(model, tmp_path)
    with torch.serialization.safe_globals([argparse.Namespace]):
        shardtensor.load(model, tmp_path)
    assert torch.equal(model.weight, saved.weight)


def test_oversized_metadata_is_refused_unread(tmp_path):
    (tmp_path / ".metadata").touch()
    os.truncate(tmp_path / ".metadata", 100 * metadata.MOST_BYTES)  # a file with no blocks
    with pytest.raises(CheckpointError, match="at most 4 GiB"):
        shardtensor.load(nn.Linear(8, 8), tmp_path)


@pytest.mark.parametrize("is_compressed", [False, True])
def test_no_flipped_bit_in_torchs_own_folder_changes_a_weight_in_silence(is_compressed, tmp_path):
    saved = save_with_torch(tmp_path, _extensions=[ZStandard()] * is_compressed)
    (file,) = tmp_path.glob("*.distcp")
    intact, refused = file.read_bytes(), 0
    for at in range(0, len(intact), 13):
        file.write_bytes(intact[:at] + bytes([intact[at] ^ 4]) + intact[at + 1 :])
        try:
            shardtensor.load(model := nn.Linear(8, 8), tmp_path)
        except CheckpointError:
            refused += 1
        else:
            torch.testing.assert_close(model.state_dict(), saved.state_dict(), rtol=0, atol=0)
    assert 0 < refused < len(intact) / 13


@pytest.mark.parametrize("given", [".", "global_step5"])
def test_deepspeeds_folder_is_named(given, tmp_path):
    (tmp_path / "global_step5").mkdir()
    for name in (
        "latest",
        "zero_to_fp32.py",
        "global_step5/zero_pp_rank_0_mp_rank_00_model_states.pt",
    ):
        (tmp_path / name).touch()
    with pytest.raises(CheckpointError, match=r"DeepSpeed.*zero_to_fp32\.py"):
        shardtensor.load(nn.Linear(8, 8), tmp_path / given)
