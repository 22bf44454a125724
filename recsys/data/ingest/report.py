"""What `prepare` found, and when dirt stops it."""

from collections.abc import Collection

from pydantic import BaseModel

from recsys.errors import UserError

TRACE = 0.01  # the share of rows (or items) up to which dirt is reported, but stops nothing

DIRT = {  # kind -> what it is, and what is done about it
    "malformed": ("lines that are not a whole row", "left out"),
    "missing": ("rows with no id or no time", "left out"),
    "unreadable": ("rows with a value that cannot be read", "left out"),
    "stray-times": ("rows over ten years from all the rest", "left out"),
    "duplicates": ("exact copies of another row", "left out"),
    "no-metadata": ("items that are not in the items file", "kept without metadata"),
    "two-metadata": ("ids with conflicting metadata", "given only one version of it"),
}


class Finding(BaseModel):
    count: int
    example: str
    of: int = 0  # how many there were to be dirty; 0 for the rows of the log

    def __str__(self) -> str:
        return f"{self.count:,}, such as {self.example}"


class Report(BaseModel):
    """It is stored with the version, and `str` gives it as `prepare` prints it."""

    columns: dict[str, str] = {}  # each column's name -> what became of it
    dirt: dict[str, Finding] = {}
    notes: dict[str, Finding] = {}  # what is worth knowing, but stops nothing
    rows_read: int = 0

    def found(self, kind: str, count: int, example: str, of: int = 0) -> None:
        if kind not in self.dirt:
            self.dirt[kind] = Finding(count=0, example=example, of=of)
        self.dirt[kind].count += count

    def note(self, what: str, count: int, example: str) -> None:
        self.notes.setdefault(what, Finding(count=0, example=example)).count += count

    def check(self, allowed: Collection[str], share: float = TRACE) -> None:
        """Stop if any kind of dirt is past `share` and not allowed."""
        complaints = []
        for kind, finding in self.dirt.items():
            total = finding.of or self.rows_read
            if kind not in allowed and finding.count > share * total:
                what, treatment = DIRT[kind]
                keep = ", or --keep-duplicates if they are real" if kind == "duplicates" else ""
                complaints.append(
                    f"{what}: {finding.count:,} of {total:,}, such as {finding.example}\n"
                    f"Mend that, or pass --allow {kind} to have them {treatment}{keep}."
                )
        if complaints:
            raise UserError("\n".join(complaints))

    def __str__(self) -> str:
        found = [
            f"{DIRT[kind][0]}, {DIRT[kind][1]}: {finding}" for kind, finding in self.dirt.items()
        ]
        found += [f"{what}: {finding}" for what, finding in self.notes.items()]
        sections = ["columns\n" + aligned(self.columns, indent="  ")]
        if found:
            sections.append("\n  ".join(["found", *found]))
        return "\n\n".join(sections)


def aligned(pairs: dict[str, str], indent: str = "") -> str:
    width = max(map(len, pairs), default=0)
    return "\n".join(f"{indent}{key:<{width}}  {value}" for key, value in pairs.items())
