"""What every command does with its flags: refusing repeats, and showing the help in panels."""

import sys
from collections import Counter
from typing import Any

from typer.core import TyperCommand, TyperOption

from yolo_deploy.errors import flag_name
from yolo_deploy.spec.options import CheckpointOptions

# The panels of the help, in order. A flag that is in none of these comes first, under "Options".
PANELS = {
    "Images and labels": "images data split val_split hold_out max_images max_pixels",
    "Checks and gates": (
        "against detect expect tolerance record max_slowdown max_loss min_agreement min_map"
    ),
    "The file": "max_batch max_det fixed_thresholds source_size fast_resize keep_fp32",
    "Engines": "builder throughput architecture",
    "Timing": "frame_size callers seconds max_seconds profile",
    "Limits on a request": "max_bytes timeout max_queue",
    "Running the model": "runtime device threads concurrency",
    "Output": "output overwrite save save_txt font report plot json help",
    "Reading a checkpoint": " ".join(CheckpointOptions.__annotations__),
}
# The meaning of these flags differs between commands. Each joins another flag, if that is there.
BESIDE = {"--batch": "--seconds", "--precision": "--runtime", "--max-pixels": "--max-bytes"}


class Command(TyperCommand):
    """A command on which only switches and flags that hold a list may be repeated."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Parse as usual, after failing with a usage error for a repeated flag."""
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for flag, count in Counter(given).items():
            if count > 1 and isinstance(flag, TyperOption) and not (flag.multiple or flag.is_flag):
                ctx.fail(f"{max(flag.opts, key=len)} takes one value, and was given {count} times.")
        return super().parse_args(ctx, args)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """Typer's own panels would read `[default: ...]` as markup, and cut long flags short."""
        from rich.panel import Panel
        from rich.table import Column, Table

        from yolo_deploy.cli.console import NARROW, console_for

        parameters = self.get_params(ctx)
        panel_of = {
            flag_name(name): title for title, names in PANELS.items() for name in names.split()
        }
        present = {flag for each in parameters for flag in each.opts}
        panel_of |= {name: panel_of[other] for name, other in BESIDE.items() if other in present}
        panels: dict[str, list[tuple[str, str]]] = {
            x: [] for x in ("Arguments", "Options", *PANELS)
        }
        for each in parameters:
            title = panel_of.get(max(each.opts, key=len), "Options")
            if record := each.get_help_record(ctx):
                panels["Arguments" if each.param_type_name == "argument" else title].append(record)

        console = console_for(sys.stdout)
        width = min(console.width, 100) if console.file.isatty() else NARROW
        with console.capture() as drawn:
            for title, records in panels.items():
                grid = Table.grid(
                    Column(style="cyan", width=26, overflow="fold"), "", padding=(0, 1)
                )
                for flag, words in records:
                    grid.add_row(flag, words.replace("\\[", "["))  # an older Typer escapes these
                if records:
                    panel = Panel(grid, title=title, title_align="left", border_style="dim")
                    console.print(panel, soft_wrap=False, width=width)
        formatter.write(f"\n{drawn.get()}")
