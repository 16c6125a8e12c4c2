"""Whatever file of weights the stock loader reads, ours reads alike, and writes alike."""

import io
import json
import zipfile

import pytest
import torch
import torch.distributed as dist
import transformers
from causal_models import Causal, tiny_causal
from ranks import on_ranks
from safetensors.torch import load_file
from twins import assert_cut, assert_same_bits, assert_same_state

import shardtensor
from shardtensor.interop.hf.tensor_files import unread_tensors


def repack(state, file, compression=zipfile.ZIP_STORED, cut_short=None):
    torch.save(state, saved := io.BytesIO())
    with zipfile.ZipFile(saved) as old, zipfile.ZipFile(file, "w", compression) as new:
        for name in reversed(old.namelist()):
            new.writestr(name, old.read(name)[: -1 if name == cut_short else None])


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@on_ranks(2)
def test_a_pickle_that_a_zip_tool_has_packed_again(compression, tmp_path):
    torch.manual_seed(0)
    dense = tiny_causal("llama")
    state = {**dense.state_dict(), "epoch": 3}
    state["lm_head.weight"] = state["lm_head.weight"].repeat(1, 3)[:, 16:32]
    if dist.get_rank() == 0:
        dense.config.save_pretrained(tmp_path)
        repack(state, tmp_path / "pytorch_model.bin", compression)
    dist.barrier()
    model = shardtensor.hf.from_pretrained(Causal, tmp_path, lazy=True)
    assert compression or not model.lm_head.weight.is_materialized
    assert_same_state(model, dense)
    assert_cut(model)


@pytest.mark.parametrize("kind", ["meta", "sparse"])
@on_ranks(2)
def test_an_unused_entry_that_has_no_plain_memory(kind, tmp_path):
    torch.manual_seed(0)
    dense = tiny_causal("llama")
    unused = torch.empty(3, device="meta") if kind == "meta" else torch.eye(3).to_sparse()
    if dist.get_rank() == 0:
        dense.config.save_pretrained(tmp_path)
        torch.save({**dense.state_dict(), "unused": unused}, tmp_path / "pytorch_model.bin")
    dist.barrier()
    assert_same_state(shardtensor.hf.from_pretrained(Causal, tmp_path, dtype=torch.float32), dense)


@on_ranks(1)
def test_a_record_that_is_too_short_is_refused(tmp_path):
    repack({"a": torch.ones(9)}, tmp_path / "a.bin", cut_short="archive/data/0")
    with pytest.raises(shardtensor.CheckpointError, match="not a readable file"):
        unread_tensors(tmp_path / "a.bin")


@on_ranks(1)
def test_a_dtype_that_torch_lacks_is_named(tmp_path):
    header = json.dumps({"w": {"dtype": "F6_E2M3", "shape": [4], "data_offsets": [0, 3]}}).encode()
    (tmp_path / "a.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(3))
    with pytest.raises(shardtensor.CheckpointError, match="has the dtype F6_E2M3"):
        unread_tensors(tmp_path / "a.safetensors")


def save_both(model, dense, folder):
    if dist.get_rank() == 0:
        dense.save_pretrained(folder / "stock")
    shardtensor.hf.save_pretrained(model, folder / "ours")
    got, want = (load_file(folder / name / "model.safetensors") for name in ("ours", "stock"))
    assert got.keys() == want.keys()
    for name in want:
        assert_same_bits(got[name], want[name])


@pytest.mark.parametrize("name", ["e8m0fnu", "e4m3fnuz", "e5m2fnuz", "float4"])
@on_ranks(2)
def test_the_newer_dtypes_of_safetensors(name, tmp_path):
    dtype = torch.float4_e2m1fn_x2 if name == "float4" else getattr(torch, f"float8_{name}")
    scales = torch.arange(1, 13, dtype=torch.uint8).view(3, 4).view(dtype)
    models = []
    for _ in range(2):
        torch.manual_seed(0)
        models.append(tiny_causal("llama"))
        models[-1].register_buffer("scales", scales)
    save_both(shardtensor.shard(models[0]), models[1], tmp_path)
    assert_same_bits(unread_tensors(tmp_path / "stock" / "model.safetensors")["scales"], scales)


@on_ranks(2)
def test_weights_that_the_original_format_fuses_are_saved_fused(tmp_path):
    from shardtensor.interop.hf import saving

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = transformers.NomicBertConfig(vocab_size=33, num_hidden_layers=2, **sizes)
    if dist.get_rank() == 0:
        transformers.AutoModel.from_config(config).save_pretrained(tmp_path)
    dist.barrier()
    dense = transformers.AutoModel.from_pretrained(tmp_path)
    save_both(shardtensor.hf.from_pretrained(transformers.AutoModel, tmp_path), dense, tmp_path)

    blanks = {key: tensor.to("meta") for key, tensor in dense.state_dict().items()}
    groups = saving._converted_together(lambda s: saving._in_original_format(dense, s), blanks)
    assert [len(keys) for keys in groups if len(keys) > 1] == [3, 3]
