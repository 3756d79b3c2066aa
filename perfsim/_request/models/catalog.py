"""Finding a model: by its built-in name, as a config.json or its folder, or on the Hugging Face hub."""

import re
from functools import cache
from pathlib import Path
from typing import Any

from hwspecs.support.errors import InputError, shown, unknown
from hwspecs.support.files import FilePath, read_table
from perfsim._request.models.config import read_model
from perfsim._request.models.layers import Model

_HUB_ID = re.compile(r"[A-Za-z0-9][\w.-]*/[A-Za-z0-9][\w.-]*", re.ASCII)


@cache
def _built_in() -> dict[str, Any]:
    return read_table(Path(__file__).with_name("models.toml"))


@cache
def _built_in_model(name: str) -> Model:
    return read_model(_built_in()[name], name, name)


def model_names() -> list[str]:
    """The names of the built-in models."""
    return list(_built_in())


def built_in_name(model: object) -> str | None:
    return next((name for name in _built_in() if _plain(name) == _plain(str(model).strip())), None)


def load_model(model: FilePath) -> Model:
    given = str(model).strip()
    if name := built_in_name(given):
        return _built_in_model(name)
    path = Path(given).expanduser()
    if len(given) < 256 and path.is_dir():
        return read_model(read_table(path / "config.json"), path.resolve().name, str(path / "config.json"))
    if given.lower().endswith(".json") or (len(given) < 256 and path.exists()):
        name = path.resolve().parent.name if path.stem == "config" else path.stem
        return read_model(read_table(path, ".json"), name, given)
    if _HUB_ID.fullmatch(given) and not path.parent.exists():
        return read_model(read_table(_download(given), ".json"), given, given)
    if "/" in given:
        raise InputError(f"There is no file or folder {shown(given, 200)}. Check the path.")
    raise InputError(f"{unknown('model', given, model_names())} For any other model, give the path of its config.json.")


def _plain(name: str) -> str:
    """So that Meta-Llama-3-8B-Instruct, llama3_8b and llama-3-8b are one."""
    return re.sub(r"[\s_-]|^meta|instruct$", "", name.lower())


@cache
def _download(repository: str) -> str:
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise InputError(
            f"{repository} looks like a hub id, which needs an extra: pip install 'perfsim[hub]'. "
            "Or give the path of its config.json."
        ) from None
    try:
        return str(hf_hub_download(repository, "config.json"))
    except Exception as error:  # the hub's client raises many kinds, and the remedy is the same
        reason = str(error).strip().partition("\n")[0][:200]
        raise InputError(
            f"Cannot fetch config.json of {repository} from the hub ({reason}). Check the id, log in if the model "
            "is gated, or download the file and give its path."
        ) from None
