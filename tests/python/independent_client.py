"""Draws and collects keys with etsi-qkd-014-client, and prints each ID with its bytes.

The one argument is the directory of a running simulator with the sites alice and bob.
"""

import base64
import json
import sys
from pathlib import Path

from etsi_qkd_014_client import QKD014Client


def connect(address: str, files: Path) -> QKD014Client:
    credentials = (str(files / name) for name in ("sae.pem", "sae.key", "ca.pem"))
    return QKD014Client(address.removeprefix("https://"), *credentials)


def main(network: Path) -> None:
    sites = json.loads((network / "network.json").read_text())["sites"]
    alice, bob = (connect(site["014"][0], Path(site["dir"])) for site in sites)

    code, status = alice.get_status("bob")
    assert (code, status.master_sae_id, status.key_size) == (200, "alice", 256)

    # Without arguments it uses GET, and with them POST.
    drawn = alice.get_key("bob")[1].keys + alice.get_key("bob", 3, 1024)[1].keys
    ids = [key.key_id for key in drawn]
    collected = bob.get_key_with_key_IDs("alice", ids)[1].keys
    assert [key.key for key in collected] == [key.key for key in drawn]

    code, error = bob.get_key_with_key_IDs("alice", ids[:1])
    assert code == 400 and "not found" in error.message

    for key in collected:
        print(key.key_id, base64.b64decode(key.key).hex())


if __name__ == "__main__":
    main(Path(sys.argv[1]))
