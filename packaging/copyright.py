#!/usr/bin/env python3
"""Prints the licences and notices of qkdkem and of every crate that is linked into it.

Usage: copyright.py FEATURES
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

SOURCE = Path(__file__).resolve().parent.parent
NOTICE_FILE = re.compile(r"(un)?licen[cs]e|copying|copyright|notice", re.IGNORECASE)
APACHE_TERMS = re.compile(
    r"Apache License\s+Version 2\.0, January 2004.*?"
    r"(END OF TERMS AND CONDITIONS|additional liability\.(?!\s*END OF))",
    re.DOTALL,
)
INTRODUCTION = """\
qkdkem is licensed under Apache-2.0 or MIT, at your option.

The terms of the Apache License 2.0 are not repeated below. They are in
/usr/share/common-licenses/Apache-2.0 on Debian, and in LICENSE-APACHE in the tarball.

Rust's standard library is linked in, under Apache-2.0 or MIT. COPYRIGHT-library.html has its
notices, if the compiler came with them. These crates are linked in too, with any C code that they
carry. Their notices follow the list.
"""


def cargo(*arguments: str) -> str:
    """What cargo prints for the features that were built."""
    command = [os.environ.get("CARGO", "cargo"), *arguments, "--locked"]
    return subprocess.check_output(
        [*command, "--features", sys.argv[1]], cwd=SOURCE, text=True
    )


def main() -> None:
    """Prints each text once, under the names of all the files that have it."""
    # The command has the provider in it. The metadata alone also lists what only tests use.
    tree = cargo("tree", "-p=qkdkem", "--edges=normal,no-proc-macro", "--prefix=none")
    linked = {tuple(line.split()[:2]) for line in tree.splitlines()}
    metadata = cargo("metadata", "--format-version=1", "--filter-platform=host-tuple")

    print(INTRODUCTION)
    files = {"qkdkem/LICENSE-MIT": SOURCE / "LICENSE-MIT"}
    for crate in json.loads(metadata)["packages"]:
        if not crate["source"] or (crate["name"], f"v{crate['version']}") not in linked:
            continue
        name, licence = f"{crate['name']} {crate['version']}", crate["license"]
        root = Path(crate["manifest_path"]).parent
        found = {
            f"{name}/{path.relative_to(root)}": path
            for path in sorted(root.rglob("*"))
            if NOTICE_FILE.match(path.name) and path.is_file()
        }
        # Only the Apache licence can be met without a text from the crate itself.
        if not any(path.parent == root for path in found.values()):
            if "Apache-2.0" not in re.split(" OR |/", licence):
                sys.exit(f"{name} is under {licence}, but has no licence file")
            licence += ", used under Apache-2.0"
        print(f"  {name}: {licence}")
        files |= found

    # Keyed by their words, since copies of one text differ in their spacing.
    notices: dict[str, tuple[str, list[str]]] = {}
    for name, path in files.items():
        text = path.read_text(encoding="utf-8", errors="replace")
        text = APACHE_TERMS.sub("[The terms of the Apache License 2.0]", text).strip()
        notices.setdefault(" ".join(text.split()), (text, []))[1].append(name)
    for text, names in notices.values():
        print("", "=" * 79, *names, "", text, sep="\n")


if __name__ == "__main__":
    main()
