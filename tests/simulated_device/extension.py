"""Compiling `device.cpp`, once for each version of it and of torch."""

import hashlib
import importlib.util
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import torch
from filelock import FileLock

SOURCE = Path(__file__).with_name("device.cpp")
FOLDER = Path(__file__).parents[2] / "build"


def build():
    digest = hashlib.sha256(SOURCE.read_bytes() + (torch.__version__ + sys.version).encode())
    library, root = FOLDER / f"sim-{digest.hexdigest()[:12]}.so", Path(torch.__file__).parent
    FOLDER.mkdir(exist_ok=True)
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            line = [os.getenv("CXX", "c++"), "-std=c++20", "-fPIC", "-shared", "-w", SOURCE]
            line += ["-DUSE_DISTRIBUTED", f"-I{root}/include", f"-I{sysconfig.get_path('include')}"]
            line += [f"-L{root}/lib", "-lc10", "-ltorch", "-ltorch_cpu", "-ltorch_python"]
            subprocess.run([*line, "-o", library.with_suffix(".new")], check=True)
            library.with_suffix(".new").replace(library)
    return library


def load():
    spec = importlib.util.spec_from_file_location("_sim", build())
    native = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(native)
    return native
