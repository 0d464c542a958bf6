"""Formats the results of `covey-agent doctor` as text or JSON."""

import json
from dataclasses import asdict, dataclass
from typing import Literal

from fleet_protocol.errors import CoveyError

CheckStatus = Literal["ok", "warning", "fault", "skipped"]


@dataclass(frozen=True)
class DiagnosticResult:
    """The result of one check. The field names are keys of the `--json` output.

    `check` is the name of the check, `verdict` is its status, and `remedy` is the suggested fix.
    """

    check: str
    verdict: CheckStatus
    detail: str
    remedy: str | None = None

    @classmethod
    def from_error(cls, check_name: str, error: CoveyError) -> "DiagnosticResult":
        return cls(check_name, "fault", error.message.removesuffix("."), error.hint)


@dataclass(frozen=True)
class DiagnosticReport:
    results: list[DiagnosticResult]

    @property
    def is_healthy(self) -> bool:
        return all(result.verdict != "fault" for result in self.results)

    def to_json(self) -> str:
        return json.dumps({"healthy": self.is_healthy, "checks": list(map(asdict, self.results))}, indent=2)

    def to_text(self) -> str:
        lines = []
        for result in self.results:
            lines.append(f"{result.check:<14}{result.verdict:<9}{result.detail}")
            if result.remedy:
                lines.append(f"{'':<23}{result.remedy}")
        return "\n".join(lines)
