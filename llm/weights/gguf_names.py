"""Picks one GGUF model from the files of a folder or a repository, by their names alone."""

import re
import shlex
from collections import Counter
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from llm.errors import LoadError

_DEFAULT_QUANT = "Q4_K_M"
_ENDING = re.compile(r"(?:-\d{5}-of-(\d{5}))?\.gguf$", re.IGNORECASE)
_PROJECTOR = re.compile(r"(?!\.).*mmproj.*\.gguf", re.IGNORECASE)
_PROJECTOR_QUANTS = ("BF16", "F16", "F32", "Q8_0")  # The best first. A tower runs in bf16.
# The guards on both sides keep F16 out of BF16, and Q4_K out of Q4_K_M.
_QUANT = re.compile(
    r"(?<![a-z\d])(UD-)?([IT]?Q\d(_[a-z\d]{1,3})*|(BF|FP?)(16|32)|(MX|NV)FP4(_MOE)?)(?![a-z\d])",
    re.IGNORECASE,
)


def stem_of(name: str) -> str:
    """The name without `.gguf` and without a split's number."""
    return _ENDING.sub("", name)


def splits_of(name: str) -> list[str]:
    """The names of all the files of the model that this file belongs to, in order."""
    ending = _ENDING.search(name)
    if not (ending and ending[1] and int(ending[1])):
        return [name]
    stem, rest = stem_of(name), ending[0].removeprefix("-")[len("00001") :]
    return [f"{stem}-{number:05}{rest}" for number in range(1, int(ending[1]) + 1)]


def gguf_models(names: Iterable[str]) -> list[str]:
    """One file of each model, in the order of their names."""
    return list({stem_of(name): name for name in sorted(filter(_is_model, names))}.values())


def _with_quant(models: list[str], quant: str) -> list[str]:
    """Matches a file's name, else its quant, else the end of its name, as Q4_K_XL in UD-Q4_K_XL."""
    wanted = stem_of(quant).lower()
    stems = {name: stem_of(name).lower() for name in models}
    endings = tuple(mark + wanted for mark in "-./")
    return (
        [name for name in models if stems[name] == wanted]
        or [name for name in models if _quant_of(name).lower() == wanted]
        or [name for name in models if stems[name].endswith(endings)]
    )


def stated_bits(name: str) -> int:
    """The bits of most weights, going by the name."""
    number = re.search(r"\d+", _quant_of(name))
    return int(number[0]) if number else 16


def default_gguf(models: list[str]) -> str:
    """Q4_K_M, else the narrowest model of at least 4 bits, else the widest."""

    def distance(name: str) -> tuple[bool, int]:
        bits = stated_bits(name)
        return bits < 4, abs(bits - 4)

    return min(_with_quant(models, _DEFAULT_QUANT) or models, key=distance)


def choose_gguf(models: list[str], place: str, quant: str | None) -> str:
    """The one model that `quant` names, or the only one."""
    if not models:
        raise LoadError(f"{place} has no GGUF files, so it has no {quant}")
    found = _with_quant(models, quant) if quant else models
    if not found:
        raise LoadError(f"{place} has no {quant}; it has {listed_quants(models)}")
    if len(found) > 1:
        choices = quant_choices(models)
        example = shlex.quote(f"{place}:{choices[found[0]]}")
        raise LoadError(
            f"{place} has several GGUF models: {', '.join(map(choices.__getitem__, found))}; "
            f"choose one, as in {example}"
        )
    return found[0]


def projector_for(model: str, names: Iterable[str]) -> str | None:
    """The model's vision projector: one that bears the model's name, else one that bears none."""

    def letters(name: str) -> str:
        bare = _QUANT.sub("", stem_of(PurePosixPath(name).name)).lower()
        return re.sub(r"mmproj|model|[^a-z\d]", "", bare)

    def rank(name: str) -> tuple[int, int, str]:
        quant = _quant_of(name).upper()
        return -len(letters(name)), (*_PROJECTOR_QUANTS, quant).index(quant), name

    folders = (PurePosixPath(model).parent, PurePosixPath())
    paths = (path for path in map(PurePosixPath, names) if path.parent in folders)
    found = (str(path) for path in paths if _PROJECTOR.fullmatch(path.name))
    return min((name for name in found if letters(name) in letters(model)), key=rank, default=None)


def projector_beside(model: Path) -> str | None:
    return projector_for(model.name, (path.name for path in model.parent.glob("*")))


def listed_quants(models: list[str]) -> str:
    return ", ".join(quant_choices(models).values())


def quant_choices(models: list[str]) -> dict[str, str]:
    """What to write after the colon for each model: its quant, unless another has it too."""
    quants = {name: _quant_of(name).upper() for name in models}
    counts = Counter(quants.values())
    return {
        name: quant if quant and counts[quant] == 1 else stem_of(name)
        for name, quant in quants.items()
    }


def _quant_of(name: str) -> str:
    """The last quant in the path, or "". A split's folder may be all that states it."""
    return ["", *(found[0] for found in _QUANT.finditer(stem_of(name)))][-1]


def _is_model(name: str) -> bool:
    """Leaves out hidden files, vision projectors, draft heads and importance matrices."""
    path = PurePosixPath(name.lower())
    # A model may have "imatrix" in its name too, but then beside its quant.
    is_imatrix = "imatrix" in path.name and not _quant_of(path.name)
    is_extra = is_imatrix or "mmproj" in path.name or path.name.startswith("mtp-")
    is_hidden = any(part.startswith(".") for part in path.parts)
    return path.suffix == ".gguf" and not (is_extra or is_hidden)
