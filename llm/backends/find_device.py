"""Finds the device that the settings ask for."""

import logging
from collections.abc import Callable

from llm.backends.cuda.device import NvidiaCard
from llm.backends.cuda.requirements import refuse_unless_triton_builds
from llm.backends.device import Device
from llm.backends.hpu.device import GaudiCard
from llm.errors import AbsentDeviceError, LoadError, ParallelSizeError, first_line
from llm.settings import EngineSettings

log = logging.getLogger(__name__)

_DEVICES: dict[str, type[Device]] = {"cpu": Device, "cuda": NvidiaCard, "hpu": GaudiCard}


def open_here(kind: str) -> Device:
    try:
        return _DEVICES[kind]()
    except RuntimeError as error:
        reason = first_line(error)
        raise LoadError(f"the device {kind} is in use, or cannot be opened: {reason}") from error


def find_device(settings: EngineSettings, open_kind: Callable[[str], Device] = open_here) -> Device:
    """With `auto`, a back end that is named after a device gets that device."""
    kind = settings.backend if settings.device == "auto" else settings.device
    device = open_kind(kind) if kind in _DEVICES else _best_present(open_kind)
    if device.kind == "cuda" and settings.backend in ("auto", "cuda"):
        refuse_unless_triton_builds()
    log.info("Device: %s", device.name)
    return device


def _best_present(open_kind: Callable[[str], Device]) -> Device:
    for kind in ("hpu", "cuda"):
        try:
            return open_kind(kind)
        except AbsentDeviceError:
            pass
        except ParallelSizeError:
            raise
        except LoadError as error:
            log.warning("A card is passed over: %s", error)
    return open_kind("cpu")
