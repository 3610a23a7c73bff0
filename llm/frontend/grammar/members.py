"""Writes the rules for an object's members, in any order or in a fixed one."""

from dataclasses import dataclass

# An object's rule remembers which keys have come in llguidance's 64-bit rule parameter, and only
# the states that a reply reaches are built. Further keys may repeat or be missing.
MAX_TRACKED_KEYS = 64


@dataclass(frozen=True, kw_only=True)
class Members:
    """Its methods return a reference to the rule for one or more members, and the rules."""

    name: str
    comma: str
    declared: list[tuple[str, bool]]  # Each one's Lark, and whether it is required.
    undeclared: list[str]
    fewest: int
    most: int | None

    def in_any_order(self) -> tuple[str, list[str]]:
        """Bit i says that `tracked[i]` has come. The required members are tracked first.

        `fewest` and `most` are enforced only if all members are tracked.
        """
        members = [member for member, _ in sorted(self.declared, key=lambda each: not each[1])]
        tracked, untracked = (
            members[:MAX_TRACKED_KEYS],
            members[MAX_TRACKED_KEYS:] + self.undeclared,
        )
        if not tracked:
            return self.in_order()
        name, count, fewest, most = self.name, len(tracked), self.fewest, self.most
        required = min(sum(is_required for _, is_required in self.declared), count)
        if untracked or most is None or not max(fewest, required, 1) <= most <= count:
            most = count
        options = []
        for bit, member in enumerate(tracked):
            is_allowed = f"bit_clear({bit})"
            if bit >= required and most < count:  # Optional keys leave room for the required.
                has_room = f"bit_count_lt([{required}:{count}], {most - required})"
                is_allowed = f"and({is_allowed}, {has_room})"
            options.append(f"{member} after_{name}::set_bit({bit}) %if {is_allowed}")
        options += (f"{member} after_{name}::_" for member in untracked)
        may_end = f"is_ones([0:{required}])" if required else "true"
        if required < fewest <= count and not untracked:
            may_end = f"and({may_end}, bit_count_gt(_, {fewest - 1}))"
        # A comma is allowed only while some key can follow it.
        may_go_on = "true" if untracked else f"not(bit_count_gt(_, {most - 1}))"
        return f"{name}::0x0", [
            f"{name}::_: {' | '.join(options)}",
            f'after_{name}::_: "" %if {may_end} | {self.comma} {name}::_ %if {may_go_on}',
        ]

    def in_order(self) -> tuple[str, list[str]]:
        """Enforces neither `fewest` nor `most`."""
        name, comma, count = self.name, self.comma, len(self.declared)
        other = f"({' | '.join(self.undeclared)})"
        rest = f"({comma} {other})*" if self.undeclared else '""'
        rules = [f"after_{name}_{count}: {rest}"]
        firsts = [f"{other} after_{name}_{count}"] if self.undeclared else []
        for index, (member, is_required) in reversed(list(enumerate(self.declared))):
            following = f"after_{name}_{index + 1}"
            times = "" if is_required else "?"
            rules.append(f"after_{name}_{index}: ({comma} {member}){times} {following}")
            firsts = [f"{member} {following}", *([] if is_required else firsts)]
        return name, [f"{name}: {' | '.join(firsts)}", *rules]

    @property
    def needs_counting(self) -> bool:
        """Whether `fewest` or `most` rules out some set of one or more members."""
        required = sum(is_required for _, is_required in self.declared)
        is_capped = self.most is not None and (self.undeclared or self.most < len(self.declared))
        return self.fewest > max(required, 1) or bool(is_capped)
