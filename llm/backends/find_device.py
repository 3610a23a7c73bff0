"""Finds the device that the settings ask for."""

import logging

from llm.backends.cuda.device import NvidiaCard
from llm.backends.cuda.requirements import refuse_unless_triton_builds
from llm.backends.device import Device
from llm.backends.hpu.device import GaudiCard
from llm.errors import AbsentDeviceError, LoadError, first_line
from llm.settings import EngineSettings

log = logging.getLogger(__name__)

_DEVICES: dict[str, type[Device]] = {"cpu": Device, "cuda": NvidiaCard, "hpu": GaudiCard}


def find_device(settings: EngineSettings) -> Device:
    """With `auto`, a back end that is named after a device gets that device."""
    kind = settings.backend if settings.device == "auto" else settings.device
    device = _open(kind) if kind in _DEVICES else _best_present()
    if device.kind == "cuda" and settings.backend in ("auto", "cuda"):
        refuse_unless_triton_builds()
    log.info("Device: %s", device.name)
    return device


def _best_present() -> Device:
    for kind in ("hpu", "cuda"):
        try:
            return _open(kind)
        except AbsentDeviceError:
            pass
        except LoadError as error:
            log.warning("A card is passed over: %s", error)
    return Device()


def _open(kind: str) -> Device:
    try:
        return _DEVICES[kind]()
    except RuntimeError as error:
        reason = first_line(error)
        raise LoadError(f"the device {kind} is in use, or cannot be opened: {reason}") from error
