"""Loading from a mock of the hub, which these tests serve on this machine."""

import hashlib
import http.server
import json
import os
import re
import threading

import pytest
import ranks
import safetensors.torch
import torch

import shardtensor

CODE = """
import torch, transformers

class Config(transformers.PreTrainedConfig):
    model_type = "remote"

class Model(transformers.PreTrainedModel):
    config_class, version = Config, {version}

    def __init__(self, config):
        super().__init__(config)
        self.layer = torch.nn.Linear(2, 2, bias=False)
        self.post_init()
"""


def files_of(version):
    classes = {"AutoConfig": "code.Config", "AutoModel": "code.Model"}
    config = {"model_type": "remote", "auto_map": classes, "version": version}
    return {
        "config.json": json.dumps(config).encode(),
        "code.py": CODE.format(version=version).encode(),
        "model.safetensors": safetensors.torch.save(
            {"layer.weight": torch.full((2, 2), 1.0 * version)}
        ),
    }


class Hub(http.server.BaseHTTPRequestHandler):
    """`reviewed` is version 1. Someone pushes to `main` each time that it has been looked up."""

    def do_GET(self):
        found = re.fullmatch(
            r"/api/models/a/b(?:/revision/(\w+))?|/a/b/resolve/(\w+)/(.+)", self.path.split("?")[0]
        )
        if not found:
            return self.answer(404, b"{}", {})
        revision = found[1] or found[2] or "main"
        if revision == "main":
            self.server.main += 1
        version = {"reviewed": 1, "main": self.server.main}.get(revision) or int(revision)
        commit, files = f"{version:040}", files_of(version)
        if not found[3]:
            names = [{"rfilename": name} for name in files]
            return self.answer(
                200, json.dumps({"id": "a/b", "sha": commit, "siblings": names}).encode(), {}
            )
        if found[3] not in files:
            return self.answer(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if found[3] == "code.py":
            self.server.code_served.add(version)
        tag = hashlib.sha1(files[found[3]]).hexdigest()
        return self.answer(200, files[found[3]], {"X-Repo-Commit": commit, "ETag": f'"{tag}"'})

    do_HEAD = do_GET

    def answer(self, status, body, headers):
        self.send_response(status)
        for header in {**headers, "Content-Length": len(body)}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *_):
        pass


def load_from(address, home):
    for name in [name for name in os.environ if name.startswith("HF_")]:
        del os.environ[name]
    os.environ.update(HF_ENDPOINT=address, HF_HOME=f"{home}/{os.environ['RANK']}", NO_PROXY="*")
    from huggingface_hub import constants
    from transformers import AutoModel

    assert address == constants.ENDPOINT
    with pytest.raises(ValueError, match="trust_remote_code"):
        shardtensor.hf.from_pretrained(AutoModel, "a/b")
    versions = []
    for options in ({"revision": "reviewed"}, {}):
        model = shardtensor.hf.from_pretrained(AutoModel, "a/b", trust_remote_code=True, **options)
        assert model.is_remote_code()
        versions.append(
            {model.version, model.config.version, *model.layer.weight.flatten().tolist()}
        )
    return versions


def test_one_revision_holds_for_the_config_the_weights_and_the_code_on_every_rank(tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.main, server.code_served = 1, set()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        try:
            # With hash seeds the ranks start afresh, and so have not read the hub's address yet.
            first, second = ranks.run_afresh(2, load_from, address, tmp_path, hash_seeds=(1, 2))
        finally:
            server.shutdown()
    assert first == second
    reviewed, (latest,) = first
    assert reviewed == {1}
    assert server.code_served == {1, latest}
