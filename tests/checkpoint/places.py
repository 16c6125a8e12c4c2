"""Where tests keep checkpoints: a folder on the disk, or a bucket of a local S3 server."""

import os
import threading
import uuid

import fsspec
import pytest


@pytest.fixture(scope="module")
def server():
    """The environment that leads to an S3 server on this machine."""
    from moto.server import create_backend_app
    from werkzeug.serving import make_server

    # S3 alone: moto's own server looks through all of its services at each request.
    moto = make_server("127.0.0.1", 0, create_backend_app("s3"), threaded=True)
    threading.Thread(target=moto.serve_forever, daemon=True).start()
    yield {
        "AWS_ENDPOINT_URL": f"http://localhost:{moto.port}",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    moto.shutdown()


@pytest.fixture(params=["disk", "s3"])
def place(request, tmp_path):
    """A new folder, and the environment that a rank needs to reach it."""
    if request.param == "disk":
        return str(tmp_path), {}
    bucket, variables = uuid.uuid4().hex, request.getfixturevalue("server")
    client_of(variables).mkdir(bucket)
    return f"s3://{bucket}/run", variables


def client_of(variables):
    address = variables["AWS_ENDPOINT_URL"]
    return fsspec.filesystem("s3", endpoint_url=address, key="test", secret="test")


def reach(place):
    if not place[1].items() <= os.environ.items():  # a new client takes longer than a save
        os.environ.update(place[1])
        fsspec.get_filesystem_class("s3").clear_instance_cache()  # which lead to an earlier server
    return place[0]
