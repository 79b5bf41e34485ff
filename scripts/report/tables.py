"""The report's tables. The first row of each is its header."""

from collections.abc import Iterable

from plots import KME_TITLES
from results import PAPER, RATE, STEPS, TRIPLE, Suite, Summary, rounded

Table = list[list[str]]

KEY_BITS = 256
LINK_BITS_PER_SECOND = (1_000, 10_000, 100_000, 1_000_000)


def _text(summary: Summary | None) -> str:
    return summary.text() if summary else ""


def _number(value: float | None) -> str:
    return "" if value is None else rounded(value)


def targets(suites: Iterable[Suite]) -> Table:
    """Every target, with its measured value."""
    verdicts = {True: "met", False: "MISSED", None: "not judged"}
    return [["Suite", "What", "Target", "Measured", "Verdict"]] + [
        [suite.name, it["subject"], it["goal"], it["measured"], verdicts[it["met"]]]
        for suite in suites
        for it in suite.targets
    ]


def kem(suite: Suite) -> Table:
    """The median of each step."""
    columns = [(case, metric) for case in suite.cases() for metric in STEPS]
    table = [
        ["Group"] + [f"{KME_TITLES[case]}: {STEPS[metric]}" for case, metric in columns]
    ]
    for group in suite.arms():
        found = [suite.get(case, group, metric) for case, metric in columns]
        table.append([group] + [rounded(it.median) if it else "" for it in found])
    return table


def paper(suite: Suite, timer: str, certificate: str) -> Table:
    """The paper's Table I. Its figures stand beside those that were timed in the same way."""
    cases = {f"{timer} {kme} {certificate}": name for kme, name in KME_TITLES.items()}
    cases = {case: name for case, name in cases.items() if case in suite.cases()}
    comparable = (timer, certificate) == ("process", "rsa2048")
    theirs = ["paper: without QKD", "paper: Cerberis XGR"] if comparable else []
    table = [["Group", *theirs, *cases.values()]]
    for group in (arm for arm in suite.arms() if arm.startswith("qkd_")):
        row = [group]
        if comparable:
            row += [f"{mean:.2f} ± {sd:.2f}" for mean, sd in PAPER.get(group, [])] or [
                "",
                "",
            ]
        twin = group.removeprefix("qkd_").upper()
        table.append(
            row + [_text(suite.get(it, group) or suite.get(it, twin)) for it in cases]
        )
    return table


def grid(suite: Suite) -> Table:
    """Arms down, and cases across."""
    return [["Arm", *suite.cases()]] + [
        [arm] + [_text(suite.get(case, arm)) for case in suite.cases()]
        for arm in suite.arms()
    ]


def times(suite: Suite) -> Table:
    """Each timed series in full."""
    table = [
        [
            "Case",
            "Arm",
            "Samples",
            "Failures",
            "Median (95% interval)",
            "Mean",
            "p90",
            "p99",
        ]
    ]
    for series in suite.series:
        if series.metric == "ms" and (it := series.summary):
            counts = [str(series.count), str(series.failures)]
            figures = [it.text(), rounded(it.mean), _number(it.p90), _number(it.p99)]
            table.append([series.case, series.arm, *counts, *figures])
    return table


def costs(suite: Suite, case: str) -> Table:
    """Bytes and CPU time for each handshake."""
    table = [
        ["Group", "Bytes to the server", "Bytes to the client", "CPU of both ends, ms"]
    ]
    for arm in suite.arms(case):
        found = [
            suite.get(case, arm, it)
            for it in ("bytes_to_server", "bytes_to_client", "cpu_ms")
        ]
        table.append([arm] + [rounded(it.mean) if it else "" for it in found])
    return table


def service(suite: Suite) -> Table:
    """Rates through nginx, and who spends the CPU time."""
    parts = {
        "client": "client",
        "nginx": "nginx",
        "agents": "agents",
        "server": "nginx and its agent",
        "kmes": "simulator",
    }
    header = ["Case", "Group", "Requests a second", "Keys drawn per handshake"]
    table = [header + [f"{name}: CPU µs per request" for name in parts.values()]]
    for case in suite.cases():
        for arm in suite.arms(case):
            keys, made = (
                suite.get(case, arm, it) for it in ("keys_drawn", "handshakes")
            )
            per = f"{keys.mean / made.mean:.2f}" if keys and made and made.mean else ""
            found = [suite.get(case, arm, f"{part}_cpu_ms") for part in parts]
            cpu = [f"{1e3 * it.median:,.0f}" if it else "" for it in found]
            table.append(
                [
                    case,
                    arm,
                    _text(suite.get(case, arm, RATE)),
                    per if arm == TRIPLE else "",
                    *cpu,
                ]
            )
    return table


def traffic(suite: Suite) -> Table:
    """What became of each kind of traffic. An arm that ran twice has the mean of its counts."""
    counts = {
        "handshakes": "Handshakes",
        "failed": "Failed",
        "waited": "Waited for the KME",
        "keys_drawn": "Keys drawn",
    }
    memory = "Both agents' MB: after a quarter, at the end"
    table = [["Traffic", "Arm", *counts.values(), "Median", "p99", memory]]
    for case in suite.cases():
        for arm in suite.arms(case):
            found = [suite.get(case, arm, metric) for metric in counts]
            time = suite.get(case, arm)
            sizes = [
                suite.get(case, arm, it) for it in ("early_megabytes", "megabytes")
            ]
            table.append(
                [case, arm]
                + [f"{it.mean:,.0f}" if it else "" for it in found]
                + [_text(time), _number(time.p99 if time else None)]
                + [", ".join(rounded(it.mean) for it in sizes if it)]
            )
    return table


def capacity(keys_per_handshake: float) -> Table:
    """What a link's key rate allows. It is arithmetic, and no machine's limit enters it."""
    table = [
        [
            "Link, kbit/s",
            "Keys a second",
            "Handshakes a second",
            "Requests a second, at 100 a connection",
            "Open connections, each renewed every minute",
            "The same, every hour",
        ]
    ]
    for bits in LINK_BITS_PER_SECOND:
        keys = bits / KEY_BITS
        rates = [keys / keys_per_handshake * factor for factor in (1, 100, 60, 3600)]
        table.append(
            [f"{bits // 1000:,}"]
            + [rounded(float(f"{it:.3g}")) for it in (keys, *rates)]
        )
    return table


def environment(suites: Iterable[Suite]) -> Table:
    """Versions and hardware. A value that differs between suites names those that it holds for."""
    values: dict[str, dict[str, list[str]]] = {}
    for suite in suites:
        for key, value in suite.environment.items():
            if value is not None:
                values.setdefault(key, {}).setdefault(str(value), []).append(suite.name)
    table = [["What", "Value"]]
    for key, found in values.items():
        texts = [
            it + f" ({', '.join(names)})" * (len(found) > 1)
            for it, names in found.items()
        ]
        table.append([key.replace("_", " "), "; ".join(texts)])
    return table
