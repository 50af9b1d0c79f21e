"""Import the shim's file by path, unmodified, for its rendering functions."""

import importlib.util
import json
import sys
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

from admission.core.errors import BadSetting
from admission.core.jsonbody import JsonObject

# These blocks would have the shim load sibling files and Pillow. Its /health gives what matters.
_SERVING_ONLY = ("image", "two_way")


@dataclass(frozen=True)
class ShimFile:
    """The shim's code and config, as loaded here."""

    path: Path
    config_path: Path
    config: JsonObject
    module: Any
    contract: Any

    def has(self, name: str) -> bool:
        """The shim reports no version, so a release is known by what it defines."""
        return hasattr(self.module, name)


def load_shim(path: Path, config_path: Path | None = None) -> ShimFile:
    """Load a shim's file, with its config, which by default is the one beside it."""
    module = _import(path)
    config_path = config_path or path.with_name("serve_config.json")
    try:
        config = json.loads(config_path.read_bytes())
        rendering = {key: value for key, value in config.items() if key not in _SERVING_ONLY}
        # The shim's variables belong to the shim's process, and its /health reports their effect.
        contract = module.Contract(rendering, env={})
    except Exception as error:
        raise BadSetting(f"--shim-config: cannot use {config_path}: {_describe(error)}") from None
    return ShimFile(path, config_path, config, module, contract)


def _import(path: Path) -> Any:
    name = "_admission_shim"
    spec = importlib.util.spec_from_loader(name, _Loader(name, str(path.absolute())))
    assert spec and spec.loader
    module: Any = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise BadSetting(f"--shim: cannot import {path}: {_describe(error)}") from None
    if not (hasattr(module, "Contract") and hasattr(module, "render_state")):
        raise BadSetting(
            f"--shim: {path} is not a decision shim: it lacks Contract or render_state"
        )
    # The latest shim downloads linked images as it collects them. Here each stays a link.
    module.fetch_image_url = lambda url, max_bytes=None: url
    return module


class _Loader(SourceFileLoader):
    def set_data(self, path: str, data: Any, *, _mode: int = 0o666) -> None:
        """Leave no __pycache__ in the vendor's folder."""


def _describe(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())
