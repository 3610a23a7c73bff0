"""Chooses between the Habana bridge's two modes. Importing torch may load it, so do this first."""

from collections.abc import MutableMapping
from importlib.metadata import version
from importlib.util import find_spec

from llm.errors import LoadError

_LAZY_MODE = "PT_HPU_LAZY_MODE"


def choose_gaudi_mode(environment: MutableMapping[str, str]) -> None:
    """Lazy mode has HPU graphs, but only Intel's own build of torch has lazy mode."""
    if not find_spec("habana_frameworks"):
        return
    torch_version = version("torch")
    is_intels_build = torch_version.partition("+")[2].startswith(("git", "hpu"))
    mode = environment[_LAZY_MODE] = environment.get(_LAZY_MODE) or str(int(is_intels_build))
    if mode != "0" and not is_intels_build:
        raise LoadError(
            f"{_LAZY_MODE}={mode} needs Intel's own build of torch, not {torch_version}: "
            "unset it to use torch.compile"
        )
    # Its default serves training, where a weight is shared between modules.
    environment.setdefault("PT_HPU_WEIGHT_SHARING", "0")
