"""Shows that the engine's simulation can fail: puts one fault at a time into a copy of the engine.

The copy is built once, with every fault behind a switch. With --check it only makes sure that each
fault's place in the code still exists.
"""

import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SOURCE = "core/engine/src"

SWITCH = """
fn has_fault(name: &str) -> bool {
    static FAULT: std::sync::OnceLock<String> = std::sync::OnceLock::new();
    *FAULT.get_or_init(|| std::env::var("FAULT").unwrap_or_default()) == name
}
"""

# A file under SOURCE, an expression that it has exactly once, and the expression that replaces that.
Edit = tuple[str, str, str]

# Each fault, a part of the name of the test that must find it, and its edits.
FAULTS: dict[str, tuple[str, list[Edit]]] = {
    "collects are neither merged nor capped": ("a_limited_kme_serves", [
        ("link/source/mod.rs", "limit - 1", "0"),
        ("device/pace.rs", "under_way < self.window", "true"),
    ]),
    "a 429 gets no back-off": ("a_limited_kme_serves", [
        ("kme/health.rs", "are_brief(RATE_LIMIT_PATIENCE)", "false"),
    ]),
    "each handshake makes calls of its own": ("steady_demand_is_served", [
        ("device/pace.rs", "spare.min(self.overdue_after(timeout))", "Duration::ZERO"),
    ]),
    "one link that hangs counts against the whole KME": ("one_links_trouble", [
        ("kme/health.rs", "failure.cause == Cause::BadGateway", "true"),
    ]),
    "a proxy's 502 is no outage": ("an_outage_of_the_collecting_kme", [
        ("kme/health.rs", "is_overload && !in_outage", "failure.cause == Cause::BadGateway || is_overload && !in_outage"),
    ]),
    "a server never learns of lost keys": ("learns_of_a_lost_pool", [
        ("handshake/answer.rs", "link.issued.age_of(&trailer.missing)", "None"),
    ]),
    "a client that draws never learns of lost keys": ("learns_of_a_lost_pool", [
        ("handshake/start.rs", "step.peer.link.issued.is_in_doubt && has_trailer", "false"),
    ]),
    "a new budget does not hold": ("a_new_budget_holds", [
        ("budget.rs", "self.keys.set_rate(rate)", "()"),
    ]),
    "the host waits for any number of unknown IDs": ("invented_ids_under_many_names", [
        ("link/source/mod.rs", "self.waits.admit_lookup(now)", "true"),
    ]),
    "a false server spends the real one's budget": ("a_false_server_costs_the_real", [
        ("link/lookup.rs", "self.purpose.standing() == Some(Standing::Anonymous)", "true"),
    ]),
    "a false server costs the key that was offered": ("a_false_server_costs_the_real", [
        ("handshake/finish.rs", "step.peer.cx.lookahead.give_back(take(&mut self.offer))", "()"),
    ]),
    "a client gives up on a late key after 300 ms": ("a_client_uses_its_timeout", [
        ("link/lookup.rs", "goes_on.then_some(MAX_PAUSE.min(waited / 2))", "None"),
    ]),
    "more stores than offers all keep keys": ("many_workers_without_an_agent", [
        ("lookahead/client.rs", "may_ask && place < MAX_OFFERS", "true"),
        ("link/forecast.rs", "self.workers > MANY", "false"),
    ]),
    "the stock of every peer is read": ("many_peers_cause_few", [
        ("site.rs", "served.truncate(WATCHED_PEERS)", "served.truncate(1000)"),
    ]),
    "a status that failed is not asked for again": ("a_status_that_failed", [
        ("link/gauge.rs", "500 << self.failures.min(most_doublings)", "600_000_000"),
    ]),
    "the KME's wait for an invented stream counts as an outage": ("a_join_that_the_kme_holds", [
        ("kme/health.rs", "(request, failure.cause)", "(request, Cause::Local)"),
    ]),
    "a handshake that the budget refuses waits first": ("that_the_budget_refuses", [
        ("link/draws.rs", "self.covered().saturating_add(available)", "usize::MAX"),
        ("peer/calls.rs", "draws.affordable(now)", "usize::from(draws.under_way.merges_draws) << 20"),
        ("step.rs", "error.is_over_budget()", "false"),
    ]),
    "a key is used without a record": ("a_few_handshakes_draw_one", [
        ("ledger.rs", "Input { key, source }", "std::mem::forget(self.entry); Input { key, source }"),
    ]),
    "a waiter is not woken at its deadline": ("nothing_breaks", [
        ("engine.rs", "(handshake, rest, review)", "(handshake, rest, Time(u64::MAX))"),
    ]),
    "a replayed hello gets the same input": ("a_flood_under_the_peers_name", [
        ("expansion/session.rs", "current.uses + 1", "1"),
        ("expansion/server.rs", "(&handshake.digest, nonce)", "(&handshake.digest, [0; 16])"),
    ]),
    "an expanded key serves past its age": ("an_outage_is_bridged", [
        ("expansion/service.rs", "self.age(now) <= self.limits.max_age", "true"),
    ]),
    "a claim can be replayed": ("recorded_hellos_prove_nothing", [
        ("expansion/session.rs", "self.hellos.insert(hello.number)", "true"),
    ]),
    "strangers spend what proved clients need": ("a_flood_under_the_peers_name", [
        ("budget.rs", "(rate.burst as usize + 2) / 4", "0"),
    ]),
    "strangers take the keys that proved clients are to get": ("served_through_a_flood", [
        ("peer/mod.rs", "self.link.announced.for_known().min(MAX_RESERVED)", "0"),
    ]),
    "a service takes the key of any listed peer": ("another_site_is_refused", [
        ("step.rs", "self.terms.allow(&peer)", "true"),
    ]),
    "a server renews with an overdue key": ("no_overdue_key_enters", [
        ("expansion/server.rs", "expire_old(&mut session.ahead, peer.device.config.max_held_age, now)", "()"),
    ]),
    "a client expands an overdue key": ("no_overdue_key_enters", [
        ("expansion/client.rs", "unused.remove().expire()", "()"),
    ]),
    "a reply from before a jump of the clocks is used": ("a_key_that_was_on_its_way", [
        ("kme/mod.rs", "!matches!(flight.job, Job::Close(..))", "false"),
    ]),
    "a key from before a peer has moved is used": ("before_a_peer_has_moved", [
        ("site.rs", "it.reconfigure(cx, &moved)", "it.reconfigure(cx, &BTreeSet::new())"),
    ]),
    "an index of a kept stream is skipped": ("warm_handshakes_do_not_wait", [
        ("link/streams.rs", "key_id(id, cursor.next)", "key_id(id, cursor.next * 2)"),
    ]),
    "workers wait on a half-hung link": ("a_half_hung_link", [
        ("waits.rs", "has_credit && !is_late", "true"),
    ]),
    "a name stays refused after its unknown IDs": ("unknown_ids_in_the_past", [
        ("waits.rs", "self.suspects.take(1, now) == 1", "false"),
    ]),
    "optional keys empty the store": ("early_renewals_leave_keys", [
        ("link/gauge.rs", "PLENTY.min(capacity / 2)", "0"),
    ]),
    "min_keys empty the store": ("a_pool_that_is_always_replaced", [
        ("peer/calls.rs", "link.gauge.surplus(at.now)", "link.gauge.surplus(at.now).or(Some(0)).map(|_| usize::MAX)"),
    ]),
    "old refusals still count": ("refusals_from_long_ago", [
        ("breaker.rs", "now - self.last < MAX_REFUSAL_GAP", "true"),
    ]),
    "the gap between calls grows with each stray refusal": ("a_call_now_and_then", [
        ("device/pace.rs", "2u32.saturating_pow(pauses)", "1"),
    ]),
    "an admitted agent's first hello gets no key announced": ("only_the_first_handshake_or_burst", [
        ("handshake/answer.rs", "self.is_trusted && announces", "false"),
    ]),
    "keys to announce take the budget of waiting handshakes": ("keys_to_announce_yield", [
        ("link/draws.rs", "self.unserved() <= self.affordable(now)", "true"),
    ]),
        "a status that has worked is not asked for again": ("once_the_status_is_back", [
        ("link/gauge.rs", "self.failures > 0", "self.stock.is_none()"),
    ]),
    "many closes go before handshakes": ("streams_that_wait_to_be_closed", [
        ("kme/mod.rs", "self.closing.len() > MAX_CALLS && self.has_opened", "self.closing.len() > MAX_CALLS"),
        ("kme/mod.rs", "self.device.pace.is_busy(now)", "false"),
    ]),
    "a small budget has no room for a spare stream": ("the_least_budget", [
        ("link/source/mod.rs", "api.stream_life().map_or(0, |_| SPARE_TRIES)", "0"),
    ]),
    "a hello lists a stream that is about to end": ("live_for_less_than_a_timeout", [
        ("link/streams.rs", "timeout.max(self.lifetime / 4)", "self.lifetime / 4"),
        ("link/streams.rs", "!self.wanted.is_empty()", "false"),
    ]),
    "a link stays down for want of a key to probe with": ("cannot_pay_for_a_probe", [
        ("kme/health.rs", "under_way.ordered + under_way.overdue_calls > 0", "under_way.ordered + under_way.overdue_calls > 0 || link.draws.budget.keys.available(now) == 0"),
    ]),
    "a server soon forgets an unknown ID": ("only_briefly_still_tells", [
        ("handshake/answer.rs", "UNKNOWN_TIME.max(peer.device.config.max_key_age)", "peer.device.config.max_key_age"),
    ]),
        "a worker that has not seen the outage never probes": ("does_not_stay_down_when", [
        ("kme/health.rs", "link.breaker.check(cx.now).is_err()", "false"),
    ]),
        "a session passes over the key that has just come for it": ("costs_one_key_of_a_kept", [
        ("expansion/session.rs", "self.drawn == now", "false"),
    ]),
    "a session draws for hellos that have gone": ("whose_hellos_have_timed_out", [
        ("engine.rs", "self.waiting.values().all(|it| it.0.awaits != awaits)", "false"),
    ]),
    "a key to announce costs a handshake its own": ("whose_own_draw_has_failed", [
        ("handshake/answer.rs", "self.is_trusted && self.route.can_draw", "false"),
    ]),
        "a server names a key from a stream that is gone": ("that_a_lost_reply_left", [
        ("expansion/server.rs", "session.unconfirmed.iter().any(is_gone)", "false"),
    ]),
    "a KME far down the list is not watched": ("every_kme_is_watched", [
        ("site.rs", "seen.insert(&it.kme)", "false"),
        ("kme/health.rs", "self.device.last_answer.is_none()", "false"),
    ]),
}  # fmt: skip


def edited() -> dict[str, str]:
    """The new text of each file that the faults touch. Line breaks in the code do not matter."""
    texts = {"lib.rs": (ROOT / SOURCE / "lib.rs").read_text() + SWITCH}
    for fault, (_, edits) in FAULTS.items():
        for name, old, new in edits:
            text = texts.get(name) or (ROOT / SOURCE / name).read_text()
            pattern = r"\s*".join(map(re.escape, re.findall(r"\w+|\S", old)))
            switch = f'(if crate::has_fault("{fault}") {{ {new} }} else {{ \\g<0> }})'
            texts[name], count = re.subn(pattern, switch, text)
            if count != 1:
                sys.exit(
                    f"{SOURCE}/{name} has {old!r} {count} times; update {Path(__file__).name}"
                )
    return texts


def build(copy: Path, texts: dict[str, str]) -> Path:
    """Builds the simulation in the copy, with these files changed, and returns the program."""
    skipped = shutil.ignore_patterns("target", ".git")
    shutil.copytree(ROOT, copy, ignore=skipped, dirs_exist_ok=True)
    for name, text in texts.items():
        (copy / SOURCE / name).write_text(text)
    run = subprocess.run(
        ["cargo", "test", "-p", "qkdkem-engine", "--test", "simulation", "--no-run"],
        cwd=copy,
        env=os.environ | {"CARGO_TARGET_DIR": str(copy / "target")},
        capture_output=True,
        text=True,
        check=False,
    )
    if not (program := re.search(r"Executable .* \((.*)\)", run.stderr)):
        sys.exit(f"the simulation did not build:\n{run.stderr}")
    return copy / program[1]


def failing_tests(program: Path, fault: str, tests: list[str]) -> list[str]:
    run = subprocess.run(
        [program, *tests],
        env=os.environ | {"FAULT": fault, "RUST_BACKTRACE": "0"},
        capture_output=True,
        text=True,
        check=False,
    )
    if "test result:" not in run.stdout:
        sys.exit(f"the simulation did not run:\n{run.stderr}")
    return re.findall(r"^test (\S+) \.\.\. FAILED", run.stdout, re.MULTILINE)


def check(program: Path) -> None:
    tests = [test for test, _ in FAULTS.values()]
    if failing := failing_tests(program, "", tests):
        sys.exit(f"the simulation fails without a fault: {', '.join(failing)}")
    missed = 0
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        found = pool.map(lambda f, t: failing_tests(program, f, [t]), FAULTS, tests)
        for fault, failing in zip(FAULTS, found, strict=True):
            print(f"{fault}: {', '.join(failing) or 'NOT FOUND'}", flush=True)
            missed += not failing
    if missed:
        sys.exit(f"the simulation missed {missed} of {len(FAULTS)} faults")


def main() -> None:
    texts = edited()
    if sys.argv[1:] != ["--check"]:
        copy = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "faults"
        check(build(copy, texts))


if __name__ == "__main__":
    main()
