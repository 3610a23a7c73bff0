"""What one row of the table of other servers' flags can say."""

from dataclasses import dataclass
from functools import cached_property


@dataclass(frozen=True)
class Rule:
    """`usage` is the flags that the rule covers, and then their value, if they take one.

    A value in capitals stands for any value, as in `-c --ctx-size N`. Other values are listed, as
    in `--dtype half|float16`. Brackets mark values that may be left out, as in `-fa [on|off]`.
    """

    usage: str

    @cached_property
    def flags(self) -> list[str]:
        return [word for word in self.usage.split() if word.startswith("-") and word[1] != "1"]

    @cached_property
    def value(self) -> str:
        return " ".join(self.usage.split()[len(self.flags) :])

    @property
    def listed_values(self) -> list[str]:
        """Empty for a switch, and for a rule that covers any value."""
        return [] if self.value.isupper() or not self.value else self.value.strip("[]").split("|")

    @property
    def needs_value(self) -> bool:
        return bool(self.value) and not self.value.startswith("[")

    def covers(self, value: str | None) -> bool:
        if value is None:
            return not self.needs_value
        return self.value.isupper() or value.strip().lower() in self.listed_values


@dataclass(frozen=True)
class Alias(Rule):
    """The flag gives one of hotslot's settings, or one `key` of a setting that is an object."""

    setting: str
    to: str | None = None  # The setting's value, if that is not the flag's own.
    key: str | None = None
    caveat: str = ""  # How the result differs from the other server's. It is logged as a warning.


@dataclass(frozen=True)
class Unneeded(Rule):
    """The flag is accepted and ignored. It must be one that cannot change an answer."""

    reason: str


@dataclass(frozen=True)
class Refused(Rule):
    """The flag stops the start."""

    advice: str
