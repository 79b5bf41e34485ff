"""Fails if the files of a crate import each other in a circle. A re-export counts as what it names."""

import re
import sys
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from subprocess import check_output

Name = tuple[str, ...]

USE = re.compile(r"(pub(?:\([^)]*\))?\s+)?\buse\s+([^;]+);")


def paths(tree: str) -> list[Name]:
    """The paths in one `use`, with its braces multiplied out."""
    tree = re.sub(r"\s+as\s+\w+|\s+", "", tree)
    while group := re.search(r"((?:\w+::)*)\{([^{}]*)\}", tree):
        items = ",".join(group[1] + item for item in group[2].split(",") if item)
        tree = tree[: group.start()] + items + tree[group.end() :]
    return [tuple(path.split("::")) for path in tree.split(",") if path]


class Crate:
    def __init__(self, source: Path) -> None:
        self.code: dict[Name, str] = {}
        for file in source.rglob("*.rs"):
            parts = file.relative_to(source).with_suffix("").parts
            name = parts[:-1] if parts[-1] in ("mod", "lib", "main") else parts
            without_tests = file.read_text().split("#[cfg(test)]\nmod ")[0]
            self.code[name] = re.sub(r"//.*|\(in [\w:]+\)", "", without_tests)

    def defining(self, module: Name, path: Name) -> Name | None:
        """The module that defines what `module` calls `path`, if it is in this crate."""
        if path[0] == "crate":
            module, path = (), path[1:]
        elif path[0] not in ("self", "super") and module + path[:1] not in self.code:
            return None
        for part in path:
            if part == "super":
                module = module[:-1]
            elif (*module, part) in self.code:
                module = (*module, part)
            elif part != "self":
                uses = re.findall(
                    r"^\S* ?use ([^;]+);", self.code[module], re.MULTILINE
                )
                named = [
                    it for tree in uses for it in paths(tree) if it[1:][-1:] == (part,)
                ]
                return self.defining(module, named[0]) if named else module
        return module

    def imports(self, module: Name) -> set[Name]:
        code = self.code[module]
        private = [tree for public, tree in USE.findall(code) if not public]
        inline = re.findall(r"(?<![\w:])[a-z_]\w*(?:::\w+)+", USE.sub("", code))
        found = {self.defining(module, it) for t in private + inline for it in paths(t)}
        return {it for it in found if it is not None and it != module}


def main() -> None:
    command = ["git", "ls-files", "*/src/lib.rs", "*/src/main.rs"]
    circles = []
    for root in check_output(command, text=True).split():
        crate = Crate(Path(root).parent)
        try:
            TopologicalSorter({it: crate.imports(it) for it in crate.code}).prepare()
        except CycleError as error:
            names = ("::".join(it) or "crate" for it in reversed(error.args[1]))
            circles.append(f"{Path(root).parent}: {' -> '.join(names)}")
    sys.exit("\n".join(circles) or None)


if __name__ == "__main__":
    main()
