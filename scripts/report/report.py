"""Turns the results of `qkdkem bench` into one HTML file, and leaves its plots beside it."""

import argparse
import base64
from collections.abc import Iterator
from html import escape
from pathlib import Path

import plots
import tables
from matplotlib.figure import Figure
from results import TRIPLE, Suite, load

STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 72em; margin: 2em auto; padding: 0 1em }
table { border-collapse: collapse; font-size: 13px; margin: 1em 0; display: block; overflow-x: auto }
th, td { border-bottom: 1px solid #ddd; padding: .25em .7em; text-align: left }
td { font-variant-numeric: tabular-nums }
img { max-width: 100%; max-height: 40em }
.bad { color: #b00020; font-weight: bold }
"""
CALIBRATION = (
    "The calibrated KME is the simulator, set to take as long over a call as the paper reports "
    "(100 ms; 5 ms in a quick run). Its figures are a calibration, not a measurement of hardware."
)
TIMED_SUITES = {
    "steady": "A long-lived client with 3 ms between handshakes, KME at 100 ms a call",
    "waits": "The paper's groups with a pool, KME at 100 ms a call",
    "cerberis": "One handshake a second on the cerberis-xgr profile",
    "hybrids": "Each triple hybrid as deployed, flat out against a local KME",
    "rustls": "rustls in memory, against a local KME",
    "load": "Loading the module",
    "curl": "One-shot curl",
    "agent": "A round trip to the agent",
    "peers": "An operator's commands",
    "wireguard": "A key for WireGuard, from the start of the calling end",
    "ike": "An IKE SA, set up by swanctl",
}


class Page:
    """The report as it grows."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.parts = [
            '<!doctype html><html lang="en"><meta charset="utf-8">',
            f"<title>qkdkem benchmarks</title><style>{STYLE}</style><h1>qkdkem benchmarks</h1>",
        ]

    def section(self, title: str, text: str = "") -> None:
        """Adds a heading, and a paragraph under it."""
        self.parts.append(f"<h2>{escape(title)}</h2>")
        self.text(text)

    def text(self, text: str, style: str = "") -> None:
        """Adds a paragraph."""
        self.parts.append(f'<p class="{style}">{escape(text)}</p>')

    def table(self, table: tables.Table) -> None:
        """Adds a table."""

        def cells(row: list[str], tag: str) -> Iterator[str]:
            for cell in row:
                style = ' class="bad"' if cell == "MISSED" else ""
                yield f"<{tag}{style}>{escape(cell)}</{tag}>"

        rows = (
            "".join(cells(row, "td" if index else "th"))
            for index, row in enumerate(table)
        )
        self.parts += ["<table>", *(f"<tr>{row}</tr>" for row in rows), "</table>"]

    def save(self, name: str, figure: Figure) -> Path:
        """Writes a figure to plots/NAME.png."""
        path = self.directory / "plots" / f"{name}.png"
        path.parent.mkdir(exist_ok=True)
        figure.savefig(path, dpi=130)
        return path

    def figure(self, name: str, figure: Figure) -> None:
        """Adds a figure, inside the page so that the report is one file."""
        data = base64.b64encode(self.save(name, figure).read_bytes()).decode()
        self.parts.append(
            f'<img alt="Plot: {name}" src="data:image/png;base64,{data}">'
        )


def overview(page: Page, suites: dict[str, Suite]) -> None:
    """Warnings, and the targets."""
    page.text(
        "Times are in milliseconds. A figure is a median, with its 95% confidence interval in "
        "brackets where there are six samples or more. Every sample is in the CSV files."
    )
    for key, value, warning in [
        ("mode", "quick", "A quick run shows only that things work"),
        ("build", "debug", "A debug build is several times slower than a release"),
    ]:
        if names := [
            name for name, it in suites.items() if it.environment[key] == value
        ]:
            page.text(f"{warning}: {', '.join(names)}.", "bad")
    for name, suite in suites.items():
        if failures := sum(series.failures for series in suite.series):
            page.text(
                f"{failures} samples failed in {name}; {name}.csv has the causes.",
                "bad",
            )
    if any(suite.targets for suite in suites.values()):
        page.section(
            "Targets", "A slow KME takes 100 ms over a call, and a local one no time."
        )
        page.table(tables.targets(suites.values()))


def the_paper(page: Page, suites: dict[str, Suite]) -> None:
    """What the paper measured."""
    if suite := suites.get("kem"):
        text = "The client flow with nothing fetched ahead, so keygen and encapsulate call a KME."
        page.section("Key exchange steps (the paper's Figures 3 and 4)", text)
        page.figure("kem", plots.kem(suite))
        page.table(tables.kem(suite))
    if suite := suites.get("paper"):
        text = "The client flow with nothing fetched ahead. The paper's figures are mean ± deviation."
        page.section("Handshakes (the paper's Table I and Figure 5)", text)
        if any("calibrated" in case for case in suite.cases()):
            page.text(CALIBRATION)
        for certificate in dict.fromkeys(case.split()[-1] for case in suite.cases()):
            page.figure(f"paper-{certificate}", plots.paper(suite, certificate))
            page.text(f"A whole s_client process, as in the paper; {certificate}:")
            page.table(tables.paper(suite, "process", certificate))
            page.text(
                f"The handshake alone, between two running processes; {certificate}:"
            )
            page.table(tables.paper(suite, "handshake", certificate))
        for case in suite.cases():
            if case.startswith(("handshake local", "handshake own")):
                page.text(
                    f"What a handshake costs, KME calls included; {case.split()[-1]}:"
                )
                page.table(tables.costs(suite, case))


def beyond_the_paper(page: Page, suites: dict[str, Suite]) -> None:
    """Ways of getting keys, and what a service feels."""
    if suite := suites.get("supply"):
        text = "Our arms use qkd_x25519mlkem768. The reference lacks it, and uses qkd_mlkem768."
        page.section("Flows, APIs and ways of getting keys", text)
        if "own" in suite.cases():
            page.figure("supply", plots.bars(suite, "own"))
        else:
            page.figure("supply", plots.supply(suite))
            page.save("server-flow", plots.supply(suite, ["014 server"]))
        page.table(tables.grid(suite))
    if suite := suites.get("local"):
        page.section("Flat out against a local KME", "Fetching the keys is included.")
        page.figure("local", plots.bars(suite, "interleaved"))
        page.table(tables.times(suite))
        page.table(tables.costs(suite, "interleaved"))
    text = "An agent at each end, and KMEs at 100 ms a call. All share this machine's cores."
    if suite := suites.get("nginx"):
        page.section("nginx, 32 and 256 clients", text)
        page.table(tables.service(suite))
    if suite := suites.get("clients"):
        page.section("nginx, 1 to 256 clients", text)
        page.figure("clients", plots.clients(suite))
        page.table(tables.service(suite))
    if suite := suites.get("traffic"):
        text = (
            "Through nginx and two agents, from a cold start, on the cerberis-xgr profile: 100 ms "
            "a call, 100 keys stored and 4 made a second. Times are of the handshakes that succeeded."
        )
        page.section("Real traffic on the paper's link", text)
        page.table(tables.traffic(suite))
    for name, title in TIMED_SUITES.items():
        if suite := suites.get(name):
            page.section(title)
            page.table(tables.times(suite))


def capacity(page: Page, steady: Suite | None) -> None:
    """The table for planning, from the keys that a handshake was seen to take."""
    for series in steady.series if steady else []:
        is_alone = series.arm == TRIPLE
        if series.metric == "keys_per_handshake" and is_alone and series.summary:
            keys = series.summary.mean
            text = f"Calculated for 256-bit keys, at the measured {keys:.3f} keys per handshake."
            page.section("What a link's key rate allows", text)
            page.table(tables.capacity(keys))


def main() -> None:
    """Writes report.html into the directory of the results."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="the --out of qkdkem bench")
    directory: Path = parser.parse_args().directory
    suites = load(directory)
    if not suites:
        raise SystemExit(
            f"{directory} has no results; run `qkdkem bench --out {directory}` first"
        )

    page = Page(directory)
    overview(page, suites)
    with_figures = {name: suite for name, suite in suites.items() if suite.cases()}
    the_paper(page, with_figures)
    beyond_the_paper(page, with_figures)
    capacity(page, suites.get("steady"))
    page.section("Versions and hardware")
    page.table(tables.environment(suites.values()))
    report = directory / "report.html"
    report.write_text("\n".join([*page.parts, "</html>\n"]), encoding="utf-8")
    print(f"The report is {report}.")


if __name__ == "__main__":
    main()
