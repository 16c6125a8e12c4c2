"""From the MODEL argument to a function that builds the model."""

import contextlib
import copy
import difflib
import importlib
import importlib.util
import json
import math
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardtensor.errors import UsageError

DTYPES = ("float32", "bfloat16", "float16", "float64")

_LARGEST_CONFIG_BYTES = 16 << 20
# The largest plausible value of a setting, by a pattern for the end of its name.
_LIMITS = {
    r"(layers?|blocks|depths?)$": 1_000,
    r"(experts|heads?|labels)$": 100_000,
    r"(size|dim|embd|width|d_model|d_ff|channels|positions|position_embeddings)$": 1 << 25,
}

Builder = Callable[[], nn.Module]


class ModelError(UsageError):
    """The MODEL argument does not lead to a model. The message is one sentence."""


def find_builder(name: str, trust_remote_code: bool) -> Builder:
    source, colon, attribute = name.rpartition(":")
    if colon and not os.path.exists(name):
        make = _find_function(source, attribute)
    elif name.endswith(".py"):
        raise ModelError(f"name the function that builds the model, as in {name}:build.")
    else:
        make = _from_config(name, trust_remote_code)

    def build() -> nn.Module:
        model = make()
        if not isinstance(model, nn.Module):
            raise ModelError(
                f"{name} returned {type(model).__name__}, and it must return a torch.nn.Module."
            )
        return model

    return build


@contextlib.contextmanager
def explaining(what: str) -> Iterator[None]:
    """Report an error of the user's code or files as one sentence."""
    try:
        yield
    except ModelError:
        raise
    except (Exception, SystemExit) as error:
        raise ModelError(f"{what} ({first_line(error)}).") from error


def first_line(error: BaseException) -> str:
    text = next(iter(str(error).strip().splitlines()), "").split(". ")[0].rstrip(".:")
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


@contextlib.contextmanager
def output_to_stderr() -> Iterator[None]:
    """Keep what a model prints out of the report."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def _find_function(source: str, attribute: str) -> Callable[[], Any]:
    with explaining(f"could not import {source}"):
        if source.endswith(".py"):
            file = Path(source).resolve()
            if not file.is_file():
                raise ModelError(f"there is no file {source}.")
            sys.path.insert(0, str(file.parent))
            name = file.stem if file.stem not in sys.modules else f"{file.stem}_model"
            spec: Any = importlib.util.spec_from_file_location(name, file)
            found = sys.modules[name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(found)
        else:
            sys.path.insert(0, os.getcwd())
            found = importlib.import_module(source)
    function: Any = found
    for step in attribute.split("."):
        function = getattr(function, step, None)
    if not callable(function):
        raise ModelError(f"{source} has no function named {attribute!r}.")
    return function


def _from_config(name: str, trust_remote_code: bool) -> Builder:
    path = Path(name).expanduser()
    is_local = os.path.exists(path) and name != ""
    if not is_local and (name.endswith(".json") or name.startswith((".", "/", "~")) or not name):
        raise ModelError(f"there is no file or folder {name!r}.")
    if is_local and path.is_dir() and not (path / "config.json").is_file():
        raise ModelError(f"the folder {name} has no config.json.")
    try:
        import transformers
    except ImportError:
        raise ModelError(
            f"{name} needs transformers, so install shardtensor's `transformers` extra."
        ) from None
    transformers.logging.set_verbosity_error()

    file = path / "config.json" if is_local and path.is_dir() else path
    if not is_local and name in transformers.CONFIG_MAPPING:
        with explaining(f"the model type {name} has no default configuration"):
            config = transformers.AutoConfig.for_model(name)
    elif is_local:
        config = _read_config(file, trust_remote_code)
    else:
        with explaining(f"{name} is not a file, a folder or a model id that can be reached"):
            settings, _ = transformers.PreTrainedConfig.get_config_dict(name)
        _check_is_known(name, settings, trust_remote_code)
        _check_sizes(name, settings)
        with explaining(f"the configuration of {name} is not valid"):
            config = transformers.AutoConfig.from_pretrained(
                name, trust_remote_code=trust_remote_code
            )

    with explaining(f"could not build {name}"):
        make = _constructor(config, trust_remote_code)

    def build() -> nn.Module:
        try:
            return make(copy.deepcopy(config))
        except (KeyError, ValueError) as error:
            # Check the activation only after a failure, since some models define their own.
            where = str(file) if is_local else f"the config.json of {name}"
            _blame_activation(error, config.to_dict(), where)
            raise

    return build


def _blame_activation(error: Exception, settings: dict[str, Any], where: str) -> None:
    """Raise if `error` is about an activation in `settings`. Transformers gives only its name."""
    from transformers.activations import ACT2FN

    for key, value in _leaves_of(settings):
        is_named = isinstance(value, str) and (
            value in error.args or (value and f" {value}" in str(error))
        )
        if is_named and "act" in key.rpartition(".")[2] and value not in ACT2FN:
            closest = difflib.get_close_matches(value.lower(), ACT2FN, n=1, cutoff=0)[0]
            raise ModelError(
                f"transformers does not know the activation {value!r} that {where} gives as "
                f"{key}, so use one that it knows, such as {closest!r}."
            ) from error


def _leaves_of(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Each value in nested settings, with its dotted key."""
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _leaves_of(inner, f"{key}.{name}" if key else str(name))
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _leaves_of(inner, key)
    else:
        yield key, value


def _read_config(file: Path, trust_remote_code: bool) -> Any:
    import transformers

    with explaining(f"{file} is not a JSON file"):
        if file.stat().st_size > _LARGEST_CONFIG_BYTES:
            raise ModelError(f"{file} is over 16 MiB, so it is not a model's config.json.")
        settings = json.loads(file.read_bytes())  # any UTF encoding, with or without a BOM
    _check_is_known(str(file), settings, trust_remote_code)
    _check_sizes(str(file), settings)
    with explaining(f"{file} is not a valid configuration"):
        if "auto_map" in settings and trust_remote_code:
            return transformers.AutoConfig.from_pretrained(file.parent, trust_remote_code=True)
        with tempfile.TemporaryDirectory() as folder:  # transformers reads plain UTF-8 only
            Path(folder, "config.json").write_text(json.dumps(settings))
            return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def _check_is_known(name: str, settings: Any, trust_remote_code: bool) -> None:
    import transformers

    kind = settings.get("model_type") if isinstance(settings, dict) else None
    if not isinstance(kind, str):
        raise ModelError(f'{name} has no "model_type", so it is not a Hugging Face configuration.')
    if kind not in transformers.CONFIG_MAPPING and not (
        "auto_map" in settings and trust_remote_code
    ):
        remedy = (
            "pass --trust-remote-code to run its own code"
            if "auto_map" in settings
            else "check the spelling"
        )
        raise ModelError(
            f"transformers does not know the model type {kind!r} of {name}, so {remedy}."
        )


def _check_sizes(name: str, settings: dict[str, Any]) -> None:
    """Refuse implausible sizes, with which a typo would build for hours."""
    for key, value in _leaves_of(settings):
        limits = (most for words, most in _LIMITS.items() if re.search(words, key))
        if isinstance(value, int | float) and value > (most := next(limits, math.inf)):
            raise ModelError(f"{name} gives {key} as {value:,}, so lower that to at most {most:,}.")


def _constructor(config: Any, trust_remote_code: bool) -> Callable[[Any], nn.Module]:
    """The class that the config names, or else the language model or bare model of its type."""
    import transformers

    remote = getattr(config, "auto_map", {}) if trust_remote_code else {}
    named = next(iter(config.architectures or ()), "")
    if not remote and isinstance(concrete := getattr(transformers, named, None), type):
        return concrete
    task = "Seq2SeqLM" if getattr(config, "is_encoder_decoder", False) else "CausalLM"
    mapping = getattr(
        transformers,
        f"MODEL_FOR_{'CAUSAL_LM' if task == 'CausalLM' else 'SEQ_TO_SEQ_CAUSAL_LM'}_MAPPING",
    )
    has_head = f"AutoModelFor{task}" in remote or type(config) in mapping
    auto = getattr(transformers, f"AutoModelFor{task}" if has_head else "AutoModel")
    if not remote:
        return (mapping if has_head else transformers.MODEL_MAPPING)[type(config)]
    return lambda own: auto.from_config(
        own, dtype=torch.get_default_dtype(), trust_remote_code=True
    )
