"""A folder's results, a JSON line each, which later calls read to know what is left."""

import dataclasses
import json
import re
from pathlib import Path
from typing import Any

OK, FAILED, SKIPPED = "ok", "failed", "skipped"


@dataclasses.dataclass
class Record:
    """A result is named by its section, case and contender. Of several, the last one counts."""

    folder: Path
    match: str = ""  # a regular expression for "case contender"; other results are not wanted
    retry: bool = False  # what failed is wanted again

    def __post_init__(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        self.path = self.folder / "results.jsonl"
        self.path.touch()

    def rows(self) -> dict[tuple[str, str, str], dict[str, Any]]:
        rows = map(json.loads, self.path.read_text().splitlines())
        return {(row["section"], row["case"], row["contender"]): row for row in rows}

    def is_open(self, section: str, case: str, contender: str) -> bool:
        row = self.rows().get((section, case, contender))
        return row is None or (self.retry and row["status"] == FAILED)

    def wants(self, section: str, case: str, contender: str) -> bool:
        is_matched = re.search(self.match, f"{case} {contender}") is not None
        return is_matched and self.is_open(section, case, contender)

    def add(
        self, section: str, case: str, contender: str, status: str, text: str, **figures: Any
    ) -> None:
        names = {"section": section, "case": case, "contender": contender, "status": status}
        with self.path.open("a") as file:
            file.write(json.dumps(names | {"text": text} | figures) + "\n")

    def failures(self) -> list[dict[str, Any]]:
        return [row for row in self.rows().values() if row["status"] == FAILED]


def line_of(row: dict[str, Any]) -> str:
    return "{section:<10}{case:<38} {contender:<11}{status:<8}{text}".format(**row)
