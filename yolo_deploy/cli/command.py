"""Refusing a flag that is given twice, where the last value would silently win."""

from collections import Counter
from typing import Any

from typer.core import TyperCommand, TyperOption


class NoRepeats(TyperCommand):
    """A command on which only switches and flags that hold a list may be repeated."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Parse as usual, after failing with a usage error for a repeated flag."""
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for flag, count in Counter(given).items():
            if count > 1 and isinstance(flag, TyperOption) and not (flag.multiple or flag.is_flag):
                ctx.fail(f"{max(flag.opts, key=len)} takes one value, and was given {count} times.")
        return super().parse_args(ctx, args)
