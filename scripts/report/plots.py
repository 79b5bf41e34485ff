"""The report's figures. Points are medians, and bars through them 95% confidence intervals."""

from collections.abc import Sequence

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, StrMethodFormatter
from results import PAPER, RATE, STEPS, TRIPLE, Suite, Summary, rounded

# Okabe and Ito's colours, which the colour-blind can tell apart.
BLUE, ORANGE, GREEN, RED, PINK, GREY = (
    "#0072b2",
    "#e69f00",
    "#009e73",
    "#d55e00",
    "#cc79a7",
    "#555555",
)
KME_TITLES = {
    "plain": "without QKD",
    "local": "local KME",
    "calibrated": "calibrated KME",
    "own": "your KMEs",
    "reference-local": "the reference, local KME",
    "reference-calibrated": "the reference, calibrated KME",
    "reference-own": "the reference, your KMEs",
}
MODES = {
    "reference": ("the reference", RED),
    "cold": ("new KME connections", PINK),
    "kept": ("kept connections", ORANGE),
    "pool": ("pool", GREEN),
    "lookahead": ("pool and lookahead (default)", BLUE),
}


def _panels(count: int, width: float, height: float) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(width, height), layout="constrained")
    panels = list(figure.subplots(1, count, sharex=True, sharey=True, squeeze=False)[0])
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color="#e5e5e5")
        axes.set_axisbelow(True)
    return figure, panels


def _logarithmic(axes: Axes, name: str) -> None:
    axes.set(**{f"{name}scale": "log"})
    axis = axes.xaxis if name == "x" else axes.yaxis
    axis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axis.set_minor_formatter(NullFormatter())


def _legend(figure: Figure, columns: int) -> None:
    entries: dict[str, Artist] = {}
    for axes in figure.axes:
        handles, labels = axes.get_legend_handles_labels()
        entries.update(zip(labels, handles, strict=True))
    figure.legend(
        entries.values(),
        entries.keys(),
        loc="outside lower center",
        ncols=columns,
        frameon=False,
    )


def _series(
    axes: Axes,
    points: Sequence[tuple[float, Summary | None]],
    label: str,
    colour: str,
    style: str,
    *,
    sideways: bool = False,
) -> None:
    found = [(place, it) for place, it in points if it]
    if not found:
        return
    places, values = [place for place, _ in found], [it.median for _, it in found]
    errors = list(zip(*(it.error_bar() for _, it in found), strict=True))
    # The reference's line lies under our slowest, so its markers must show around that one's.
    size = 10 if label == MODES["reference"][0] else 5
    if sideways:
        axes.errorbar(
            values, places, xerr=errors, fmt=style, color=colour, label=label, ms=5
        )
    else:
        axes.errorbar(
            places, values, yerr=errors, fmt=style, color=colour, label=label, ms=size
        )


def _rows(axes: Axes, names: Sequence[str]) -> None:
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.set_xlabel("ms")
    _logarithmic(axes, "x")


def kem(suite: Suite) -> Figure:
    """The paper's Figures 3 and 4."""
    groups = suite.arms()
    figure, panels = _panels(len(suite.cases()), 11, 1.6 + 0.25 * len(groups))
    for axes, case in zip(panels, suite.cases(), strict=True):
        looks = zip(
            STEPS.items(), (BLUE, ORANGE, GREEN), "osD", (-0.2, 0, 0.2), strict=True
        )
        for (metric, name), colour, style, shift in looks:
            points = [
                (row + shift, suite.get(case, it, metric))
                for row, it in enumerate(groups)
            ]
            _series(axes, points, name, colour, style, sideways=True)
        _rows(axes, [group.removeprefix("qkd_") for group in groups])
        axes.set_title(KME_TITLES[case])
    _legend(figure, 3)
    return figure


def paper(suite: Suite, certificate: str) -> Figure:
    """The paper's Figure 5, with its figures beside ours."""
    groups = [group for group in suite.arms() if group.startswith("qkd_")]
    figure, panels = _panels(2, 11, 2 + 0.25 * len(groups))
    titles = {"process": "a whole s_client process", "handshake": "the handshake alone"}
    looks = {"local": BLUE, "calibrated": ORANGE, "own": ORANGE}
    for axes, (timer, title) in zip(panels, titles.items(), strict=True):
        for kme, name in KME_TITLES.items():
            case = f"{timer} {kme} {certificate}"
            arms = (
                [it.removeprefix("qkd_").upper() for it in groups]
                if kme == "plain"
                else groups
            )
            points = [(row, suite.get(case, arm)) for row, arm in enumerate(arms)]
            colour = looks.get(kme.removeprefix("reference-"), GREEN)
            style = "x" if kme.startswith("reference") else "o"
            _series(axes, points, name, colour, style, sideways=True)
        _rows(axes, [group.removeprefix("qkd_") for group in groups])
        axes.set_title(f"{title}, {certificate}")
    rows = [row for row, group in enumerate(groups) if group in PAPER]
    theirs = [("paper: without QKD (mean)", "s"), ("paper: Cerberis XGR (mean)", "D")]
    for column, (name, style) in enumerate(theirs if certificate == "rsa2048" else []):
        means = [PAPER[groups[row]][column][0] for row in rows]
        panels[0].plot(means, rows, style, color=GREY, fillstyle="none", label=name)
    _legend(figure, 4)
    return figure


def supply(
    suite: Suite, flows: Sequence[str] = ("014 server", "014 client", "004 client")
) -> Figure:
    """Handshake time against the KME's delay, for each way of getting keys."""
    figure, panels = _panels(len(flows), 3.5 + 2.5 * len(flows), 4.2)
    delays = sorted(int(case.split()[0]) for case in suite.cases())
    baselines = [arm for arm in suite.arms() if " " not in arm]
    for axes, flow in zip(panels, flows, strict=True):
        lines = [
            (f"{flow} {mode}", name, colour, "o-")
            for mode, (name, colour) in MODES.items()
        ]
        lines += [(arm, f"{arm}, no QKD", GREY, "--") for arm in baselines]
        for arm, name, colour, style in lines:
            points = [(delay, suite.get(f"{delay} ms", arm)) for delay in delays]
            _series(axes, points, name, colour, style)
        api, drawer = flow.split()
        axes.set_title(f"ETSI {api}, {drawer} flow")
        axes.set_xlabel("simulated KME's delay per call, ms")
        _logarithmic(axes, "y")
    panels[0].set_ylabel("TLS handshake, ms")
    _legend(figure, 2 if len(flows) == 1 else 3)
    return figure


def bars(suite: Suite, case: str) -> Figure:
    """The median time of each arm of one case."""
    found = [(arm, it) for arm in suite.arms(case) if (it := suite.get(case, arm))]
    figure, [axes] = _panels(1, 8, 0.9 + 0.35 * len(found))
    names = [arm for arm, _ in found]
    colours = [
        RED if "reference" in it else GREY if it[0] == "X" else BLUE for it in names
    ]
    drawn = axes.barh(names, [it.median for _, it in found], color=colours)
    axes.bar_label(drawn, [rounded(it.median) for _, it in found], padding=4)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set_xlabel("TLS handshake, median, ms")
    return figure


def clients(suite: Suite) -> Figure:
    """Requests a second against the number of clients."""
    figure = Figure(figsize=(11, 4), layout="constrained")
    counts = sorted({int(case.split()[0]) for case in suite.cases()})
    titles = {
        "no reuse": "a new connection for each request",
        "reuse": "connections reused",
    }
    for axes, (reuse, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        for arm in suite.arms():
            points = [
                (it, suite.get(f"{it} clients, {reuse}", arm, RATE)) for it in counts
            ]
            _series(
                axes, points, arm, {TRIPLE: BLUE, "X25519": GREY}.get(arm, ORANGE), "o-"
            )
        _logarithmic(axes, "x")
        axes.set(
            title=title, xlabel="clients", ylabel="requests a second", xticks=counts
        )
        axes.set_ylim(bottom=0)
        axes.minorticks_off()
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color="#e5e5e5")
    _legend(figure, 3)
    return figure
