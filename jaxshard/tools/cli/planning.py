"""Printing a plan, and reading the one option whose value may be left out."""

import json
import sys
from typing import Any

from typer.core import TyperCommand

import jaxshard


class PlanCommand(TyperCommand):
    """Gives a bare `--lora` its rank, since Typer has no optional values."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        following = [*args[1:], ""]
        filled = [
            "--lora=16" if word == "--lora" and not after.removeprefix("-").isdecimal() else word
            for word, after in zip(args, following, strict=False)
        ]
        return super().parse_args(ctx, filled)


def print_plan(source: str, as_json: bool, **options: Any) -> None:
    def show(line: str) -> None:
        print(line, file=sys.stderr)

    plan = jaxshard.plan(source, progress=show if sys.stderr.isatty() else None, **options)
    print(json.dumps(plan.to_dict(), indent=2) if as_json else plan)
