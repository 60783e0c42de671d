"""The results file, with one JSON line for each result. Later runs read it to see what is left."""

import dataclasses
import itertools
import json
import re
from pathlib import Path
from typing import Any

OK, FAILED, SKIPPED = "ok", "failed", "skipped"
Row = dict[str, Any]  # a line of the file
_NAMED_BACK_ENDS = ("hopper", "mma", "triton", "cudnn")  # `auto` and PyTorch always run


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

    def _lines(self) -> list[Row]:
        return list(map(json.loads, self.path.read_text().split("\n")[:-1]))  # complete lines

    def rows(self) -> dict[tuple[str, str, str], Row]:
        return {(row["section"], row["case"], row["contender"]): row for row in self._lines()}

    def given_up(self, label: str) -> str | None:
        """Returns why a case is not run, if its back end hangs and would use up the time."""
        latest = itertools.takewhile(lambda row: row["section"] != "machine", self._lines()[::-1])
        hung = [f"{row['case']} {row['contender']}" for row in latest if row.get("hung")]
        for name in _NAMED_BACK_ENDS:
            if name in label and sum(name in case for case in hung) >= 2:
                return f"not run, as {name} has hung or crashed twice in this call"
        return None

    def is_pending(self, section: str, case: str, contender: str) -> bool:
        row = self.rows().get((section, case, contender))
        return row is None or (self.retry and row["status"] == FAILED)

    def wants(self, section: str, case: str, contender: str) -> bool:
        is_matched = re.search(self.match, f"{case} {contender}") is not None
        return is_matched and self.is_pending(section, case, contender)

    def add(
        self, section: str, case: str, contender: str, status: str, text: str, **figures: Any
    ) -> None:
        names = {"section": section, "case": case, "contender": contender, "status": status}
        with self.path.open("a") as file:
            file.write(json.dumps(names | {"text": text} | figures) + "\n")

    def failures(self) -> list[Row]:
        return [row for row in self.rows().values() if row["status"] == FAILED]


def line_of(row: Row) -> str:
    return "{section:<10}{case:<38} {contender:<11}{status:<8}{text}".format(**row)
