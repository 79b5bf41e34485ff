"""Shows that the engine's simulation can fail: puts one fault at a time into a copy of the engine.

With --check it only makes sure that each fault's place in the code still exists.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

# The modules of the simulation, with the quick ones first.
PARTS = [
    "outages",
    "losses",
    "strangers",
    "only_peers",
    "jumps",
    "lookahead",
    "streams",
    "limits",
    "expansion",
    "rare",
    "random",
]

# A file under core/engine/src, text that it has exactly once, and what replaces that.
Edit = tuple[str, str, str]

FAULTS: dict[str, list[Edit]] = {
    "collects are neither merged nor capped": [
        ("link/lookups.rs", "let limit = device.batch.collect;", "let limit = 1;"),
        ("kme/pace.rs", "under_way < self.window &&", ""),
    ],
    "a 429 gets no back-off": [
        ("kme/health.rs", "link.is_briefly_refused(RATE_LIMIT_PATIENCE, now)", "false"),
    ],
    "each handshake makes calls of its own": [
        ("kme/pace.rs", "spare.min(self.overdue_after(timeout))", "Duration::ZERO"),
    ],
    "one link that hangs counts against the whole KME": [
        ("kme/health.rs", "false => Evidence::Inconclusive,", "false => Evidence::Conclusive,"),
    ],
    "a proxy's 502 counts as an answer": [
        ("kme/health.rs", "Cause::Empty | Cause::NotFound", "Cause::BadGateway | Cause::Empty | Cause::NotFound"),
    ],
    "a server never learns of lost keys": [
        ("handshake/answer.rs", "pool.issued.age_of(&extensions.missing)", "None"),
    ],
    "a client that draws never learns of lost keys": [
        ("link/pool.rs", "self.is_in_doubt || self.doubts.take(1, now) == 1", "false"),
    ],
    "a new budget does not hold": [
        ("link/pool.rs", "self.budget.set_rate(config.key_budget);", ""),
    ],
    "the host waits for any number of unknown IDs": [
        ("link/lookups.rs", "!cx.unknown_ids.may_look_up(&self.reputation, cx.now)", "false"),
    ],
    "a false server spends the real one's budget": [
        ("link/lookup.rs", "self.is_from_hello() || self.rank() == Rank::Spare", "true"),
        ("link/lookups.rs", "lookup.is_from_hello() && self.budget.available", "self.budget.available"),
    ],
    "a false server costs the key that was offered": [
        ("handshake/mod.rs", "check.discard(site);", ""),
    ],
    "a client gives up on a late key after 300 ms": [
        ("link/lookup.rs", "goes_on.then_some", "false.then_some"),
    ],
    "more stores than offers all keep keys": [
        ("lookahead/client.rs", "may_ask && place < MAX_OFFERS", "true"),
        ("link/workers.rs", "self.count > MANY", "false"),
    ],
    "the stock of every peer is read": [
        ("engine.rs", "served.truncate(WATCHED_PEERS);", "served.truncate(1000);"),
    ],
    "a refused hello has its peer's stock read": [
        ("engine.rs", "it.has_served", "true"),
        ("handshake/answer.rs", "handshake.standing = admit(", "site.peer(trailer.sender)?; handshake.standing = admit("),
    ],
    "a status that failed is not asked for again": [
        ("link/mod.rs", "pause.min(MAX_STATUS_PAUSE)", "MAX_STATUS_PAUSE * 1000"),
    ],
    "the KME's wait for an invented stream counts as an outage": [
        ("kme/health.rs", "flight.job.may_be_one_sided()", "false"),
    ],
    "a panic is blamed on the KME": [
        ("kme/health.rs", "Cause::Local => return false,", ""),
    ],
    "a handshake that the budget refuses waits first": [
        ("link/pool.rs", "if !is_affordable { self.waiters.remove(place); } is_affordable", "true"),
        ("peer.rs", "self.link.pool.affordable(under_way, now)", "usize::from(under_way.merges_draws) << 20"),
        ("handshake/mod.rs", "error.is_over_budget()", "false"),
    ],
    "a key is used without a record": [
        ("ledger.rs", "(self.key, used)", "std::mem::forget(self.entry); (self.key, used)"),
    ],
    "a waiter is not woken at its deadline": [
        ("engine.rs", "self.deadlines.insert((handshake.deadline(), id));", ""),
    ],
    "a replayed hello gets the same input": [
        ("expansion/session.rs", "number: current.uses + 1, nonce,", "number: 1, nonce: [0; 16],"),
    ],
    "an expanded key serves past its age": [
        ("expansion/mod.rs", "self.age(now) <= self.limits.max_age &&", ""),
    ],
    "a claim can be replayed": [
        ("expansion/session.rs", "|| !self.hellos.insert(hello.number)", ""),
    ],
    "strangers spend what renewals need": [
        ("budget.rs", "(rate.burst as usize + 2) / 4", "0"),
    ],
    "a service takes the key of any listed peer": [
        ("handshake/mod.rs", "self.terms.allow(&peer)", "true"),
    ],
    "a server renews with an overdue key": [
        ("expansion/server.rs", "expire_old(&mut session.ahead, peer.device.config.max_held_age, now);", ""),
    ],
    "a client expands an overdue key": [
        ("expansion/client.rs", "unused.remove().expire();", ""),
    ],
    "a reply from before a jump of the clocks is used": [
        ("kme/mod.rs", "flight.reload == Some(Reload::StartedOver)", "false"),
    ],
    "an index of a kept stream is skipped": [
        ("link/streams.rs", "Ok(_) => cursor.next += 1,", "Ok(_) => cursor.next += 2,"),
    ],
}  # fmt: skip


def edited(edits: list[Edit]) -> dict[str, str]:
    """The new text of each file that the edits touch. Line breaks in the code do not matter."""
    texts: dict[str, str] = {}
    for name, old, new in edits:
        text = texts.get(name) or (ROOT / "core/engine/src" / name).read_text()
        pattern = r"\s*".join(map(re.escape, re.findall(r"\w+|\S", old)))
        texts[name], count = re.subn(pattern, new, text)
        if count != 1:
            sys.exit(
                f"core/engine/src/{name} has {old!r} {count} times; update {Path(__file__).name}"
            )
    return texts


def failing_tests(copy: Path, texts: dict[str, str]) -> list[str]:
    """Runs the simulation on the copy, with these files changed, until a part of it fails."""
    shutil.copytree(
        ROOT / "core/engine",
        copy / "core/engine",
        copy_function=shutil.copy,
        dirs_exist_ok=True,
    )
    for name, text in texts.items():
        (copy / "core/engine/src" / name).write_text(text)
    environment = os.environ | {"CARGO_TARGET_DIR": str(copy / "target")}
    for part in PARTS:
        command = [
            "cargo",
            "test",
            "-p",
            "qkdkem-engine",
            "--test",
            "simulation",
            f"{part}::",
        ]
        run = subprocess.run(
            command,
            cwd=copy,
            env=environment,
            capture_output=True,
            text=True,
            check=False,
        )
        if "test result:" not in run.stdout:
            sys.exit(f"the simulation did not run:\n{run.stderr}")
        if failing := re.findall(
            r"^test (\S+) \.\.\. FAILED", run.stdout, re.MULTILINE
        ):
            return failing
    return []


def main() -> None:
    faulty = {name: edited(edits) for name, edits in FAULTS.items()}
    if sys.argv[1:] == ["--check"]:
        return
    copy = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "faults"
    skipped = shutil.ignore_patterns("target", ".git")
    shutil.copytree(ROOT, copy, ignore=skipped, dirs_exist_ok=True)
    if failing := failing_tests(copy, {}):
        sys.exit(f"the simulation fails without a fault: {', '.join(failing)}")
    missed = []
    for name, texts in faulty.items():
        failing = failing_tests(copy, texts)
        print(f"{name}: {', '.join(failing) or 'NOT FOUND'}", flush=True)
        if not failing:
            missed.append(name)
    if missed:
        sys.exit(f"the simulation missed {len(missed)} of {len(faulty)} faults")


if __name__ == "__main__":
    main()
