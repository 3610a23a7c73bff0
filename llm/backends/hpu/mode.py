"""Chooses the Habana bridge's mode and cache. Importing torch may load it, so do this first."""

import logging
import os
from collections.abc import Iterable, MutableMapping
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from llm.errors import LoadError

log = logging.getLogger(__name__)

_LAZY_MODE = "PT_HPU_LAZY_MODE"
_RECIPE_CACHE = "PT_HPU_RECIPE_CACHE_CONFIG"
_RECIPE_MEGABYTES = 8192  # Beyond them the bridge deletes its oldest recipes.


def choose_gaudi_mode(environment: MutableMapping[str, str]) -> None:
    """Lazy mode has HPU graphs, so it is the default wherever it can run."""
    if not (bridge := find_spec("habana_frameworks")):
        return
    lacking = _what_lazy_mode_lacks(bridge.submodule_search_locations or ())
    mode = environment[_LAZY_MODE] = environment.get(_LAZY_MODE) or ("0" if lacking else "1")
    if mode != "0" and lacking:
        raise LoadError(f"{_LAZY_MODE}={mode} needs {lacking}: unset it to use torch.compile")
    # Its default serves training, where a weight is shared between modules.
    environment.setdefault("PT_HPU_WEIGHT_SHARING", "0")
    if mode == "0":  # Intel's compiler may then use several threads.
        environment.setdefault("FUSER_ENABLE_MULTI_THREADED_INVOCATIONS", "1")
    if _RECIPE_CACHE not in environment:
        environment[_RECIPE_CACHE] = _default_recipe_cache(environment)
    if not environment[_RECIPE_CACHE]:  # The bridge would refuse an empty value.
        del environment[_RECIPE_CACHE]


def _what_lazy_mode_lacks(bridge_folders: Iterable[str]) -> str | None:
    torch_version = version("torch")
    if not torch_version.partition("+")[2].startswith(("git", "hpu")):
        return f"Intel's own build of torch, not {torch_version}"
    # Intel means to drop lazy mode. Each mode has a library, and the other one's name has a 2.
    libraries = {
        path.name.partition("_plugin")[0]
        for folder in bridge_folders
        for path in Path(folder, "torch/lib").rglob("libhabana_pytorch*_plugin*")
    }
    if libraries == {"libhabana_pytorch2"}:
        return "a release of habana-torch-plugin that still has lazy mode"
    return None


def _default_recipe_cache(environment: MutableMapping[str, str]) -> str:
    """Recipes are compiled shapes. The bridge aborts on a folder that it cannot make or parse."""
    caches = environment.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    folder = Path(caches, "hotslot-gaudi")
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        problem = "" if os.access(folder, os.W_OK) else "it is read-only"
    except OSError as error:
        problem = str(error.strerror)
    if problem := problem or ("its path has a comma" if "," in str(folder) else ""):
        log.warning("Compiled shapes cannot be kept in %s: %s", folder, problem)
        return ""
    # The bridge may add a rank's number to the name, so the recipes lie one level down.
    return f"{folder / 'recipes'},False,{_RECIPE_MEGABYTES}"
