"""The ways a load or a request is refused. Each message is written for the user."""


class LoadError(Exception):
    """The server cannot start as configured."""


class AbsentDeviceError(LoadError):
    """The machine has no such device, or nothing to reach it with."""


class ParallelSizeError(LoadError):
    """The machine has cards, but cannot give one to each rank."""


class DownloadError(LoadError):
    """The hub did not deliver. Another try may succeed."""


class UnsupportedError(LoadError):
    """The model has a feature that hotslot's own blocks lack. The fallback may still run it."""


class RequestError(Exception):
    """The request is at fault, and would be refused again."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class GenerationError(Exception):
    """A request failed after it had begun. Others go on."""


class OverloadedError(Exception):
    """The waiting line is full, or the request has waited too long."""


class UnavailableError(Exception):
    """The engine has stopped."""


class RankLostError(LoadError):
    """One of the ranks that share a model has ended, so no step can finish."""


def is_panic(error: BaseException) -> bool:
    """A panic in a Rust library is no `Exception`, and its class cannot be imported."""
    return type(error).__name__ == "PanicException"


def first_line(error: BaseException) -> str:
    """A library's error, cut to fit in a one-line message."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
