"""What `qkdkem bench` has written. The statistics are its own; none are computed here."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

TRIPLE = "qkd_x25519mlkem768"
STEPS = {"keygen_ms": "keygen", "encaps_ms": "encapsulate", "decaps_ms": "decapsulate"}
RATE = "requests_per_second"

# Table I of "QKD-KEM: Hybrid QKD Integration into TLS with OpenSSL Providers": the mean and the
# standard deviation of 20 runs of s_client in ms, without QKD and on Cerberis XGR hardware.
PAPER = {
    "qkd_mlkem512": ((18.22, 0.26), (300.96, 23.67)),
    "qkd_mlkem768": ((13.47, 0.48), (310.76, 20.03)),
    "qkd_mlkem1024": ((13.43, 0.58), (298.50, 25.17)),
    "qkd_bikel1": ((14.61, 0.39), (300.10, 20.95)),
    "qkd_bikel3": ((15.40, 0.39), (315.78, 14.90)),
    "qkd_bikel5": ((19.49, 0.55), (551.01, 243.05)),
    "qkd_frodo640aes": ((14.35, 0.47), (316.01, 13.57)),
    "qkd_frodo640shake": ((17.60, 0.57), (320.42, 1.57)),
    "qkd_frodo976aes": ((15.53, 0.71), (318.44, 10.55)),
    "qkd_frodo976shake": ((22.19, 0.55), (322.12, 9.58)),
    "qkd_frodo1344aes": ((17.37, 0.42), (320.69, 1.94)),
    "qkd_frodo1344shake": ((29.70, 0.35), (321.77, 3.81)),
    "qkd_hqc128": ((23.93, 0.58), (320.57, 2.14)),
    "qkd_hqc192": ((45.35, 1.07), (349.89, 23.99)),
    "qkd_hqc256": ((72.92, 0.48), (362.40, 19.96)),
}


def rounded(value: float) -> str:
    """Three significant digits, or all of a larger number's."""
    decimals = 2 - math.floor(math.log10(abs(value))) if value else 0
    return f"{value:,.{min(max(decimals, 0), 6)}f}"


@dataclass(frozen=True)
class Summary:
    """The successful samples of one series."""

    median: float
    interval: tuple[float, float] | None
    mean: float
    deviation: float | None
    p90: float | None
    p99: float | None

    def text(self) -> str:
        """The median and its 95% confidence interval."""
        if self.interval is None:
            return rounded(self.median)
        low, high = self.interval
        return f"{rounded(self.median)} ({rounded(low)} to {rounded(high)})"

    def error_bar(self) -> tuple[float, float]:
        """How far the interval reaches below and above the median."""
        low, high = self.interval or (self.median, self.median)
        return self.median - low, high - self.median


@dataclass(frozen=True)
class Series:
    """One metric of one arm in one case."""

    case: str
    arm: str
    metric: str
    count: int
    failures: int
    summary: Summary | None


class Suite:
    """One suite's JSON file."""

    def __init__(self, document: dict[str, Any]) -> None:
        self.name: str = document["suite"]
        self.environment: dict[str, Any] = document["environment"]
        self.targets: list[dict[str, Any]] = document["targets"]
        self.series = [
            Series(**{**it, "summary": it["summary"] and Summary(**it["summary"])})
            for it in document["series"]
        ]
        self._found = {(it.case, it.arm, it.metric): it.summary for it in self.series}

    def get(self, case: str, arm: str, metric: str = "ms") -> Summary | None:
        """None if it was not measured, or never succeeded."""
        return self._found.get((case, arm, metric))

    def cases(self) -> list[str]:
        """The cases that have a result, in the order measured."""
        return list(dict.fromkeys(it.case for it in self.series if it.summary))

    def arms(self, case: str | None = None) -> list[str]:
        """The arms that have a result, in one case or in any."""
        found = (it for it in self.series if it.summary and case in (None, it.case))
        return sorted({it.arm for it in found}, key=_order)


def _order(arm: str) -> tuple[int, str]:
    """Standard groups, then the paper's in its order, then the rest."""
    if arm in PAPER:
        return list(PAPER).index(arm), arm
    return (-1 if arm[:1].isupper() else len(PAPER)), arm


def load(directory: Path) -> dict[str, Suite]:
    """Every suite that has results in a directory, oldest first."""
    suites = {}
    for path in sorted(directory.glob("*.json"), key=lambda it: it.stat().st_mtime):
        try:
            document = json.loads(path.read_text(encoding="utf-8"))
            if "suite" in document:
                suites[document["suite"]] = Suite(document)
        except (ValueError, KeyError, TypeError) as error:
            raise SystemExit(
                f"{path} is damaged ({error}); run its suite again"
            ) from error
    return suites
