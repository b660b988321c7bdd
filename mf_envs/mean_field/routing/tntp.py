"""The TNTP text format of the Transportation Networks for Research collection."""

import math
import re
from pathlib import Path
from typing import NamedTuple, NoReturn

import networkx as nx

from mf_envs.mean_field.routing.network import FilePath, Trip

# The columns after a link's two nodes. Speed, toll and type may follow, and are not used.
COLUMNS = ("capacity", "length", "free_flow_time", "b", "power")
# Published totals are rounded.
TOTAL_TOLERANCE = 1e-4


def read_tntp_network(path: FilePath) -> nx.MultiDiGraph:
    """The road network in a TNTP file, such as SiouxFalls_net.tntp.

    Args:
        path: The file. A fault in it raises a ValueError with its line and cause.

    Returns:
        A graph whose nodes count from 1. Its edges have the attributes `capacity`, `length`,
        `free_flow_time`, `b` and `power`. Nodes below `<FIRST THRU NODE>` have `through=False`.
    """
    metadata, lines = _read(path)
    n_nodes = metadata["NUMBER OF NODES"].whole("number") if "NUMBER OF NODES" in metadata else None
    graph, width = nx.MultiDiGraph(), None
    for line in lines:
        row, _, rest = line.text.partition(";")
        fields, least = row.split(), 2 + len(COLUMNS)
        if len(fields) < least:
            line.refuse(
                f"a link needs {least} numbers before its ';', with spaces or tabs between them "
                f"(from, to, {', '.join(COLUMNS)}), but the line reads {line.text!r}"
            )
        if rest.strip("; \t"):
            line.refuse(f"a line holds one link, but {rest.strip()!r} follows its ';'")
        if len(fields) != (width := width or len(fields)):
            line.refuse(f"this link has {len(fields)} columns, but the first one has {width}")
        tail, head = (line.part(field).whole("node", n_nodes) for field in fields[:2])
        numbers = {
            name: line.part(field).amount(name) for name, field in zip(COLUMNS, fields[2:], strict=False)
        }
        if numbers["b"] and not numbers["capacity"]:
            line.refuse("the capacity must be positive where b is")
        graph.add_edge(tail, head, **numbers)
    if (declared := metadata.get("NUMBER OF LINKS")) and declared.amount("number") != len(lines):
        declared.refuse(f"{declared.text} links are declared, but the file has {len(lines)}")
    first_through = metadata["FIRST THRU NODE"].amount("node") if "FIRST THRU NODE" in metadata else 1
    nx.set_node_attributes(graph, {node: node >= first_through for node in graph}, "through")
    return graph


def read_tntp_trips(path: FilePath) -> list[Trip]:
    """The demand in a TNTP file, such as SiouxFalls_trips.tntp.

    Args:
        path: The file. A fault in it raises a ValueError with its line and cause.

    Returns:
        (origin, destination, departure, vehicles) for each positive flow. Every departure is 0.
    """
    metadata, lines = _read(path)
    n_zones = metadata["NUMBER OF ZONES"].whole("number") if "NUMBER OF ZONES" in metadata else None
    flows: dict[tuple[int, int], float] = {}
    origin = None
    for line in lines:
        if heading := re.fullmatch(r"origin\s*(\S*)", line.text, re.IGNORECASE):
            origin = line.part(heading[1]).whole("origin", n_zones)
            continue
        if origin is None:
            line.refuse(f"expected 'Origin n' before any flow, but the line reads {line.text!r}")
        for pair in filter(str.strip, line.text.split(";")):
            if len(parts := pair.split(":")) != 2:
                line.refuse(f"expected 'destination : flow;', got {pair.strip()!r}")
            destination = line.part(parts[0]).whole("destination", n_zones)
            if (origin, destination) in flows:
                line.refuse(f"the flow from {origin} to {destination} is given twice")
            flows[origin, destination] = line.part(parts[1]).amount("flow")
    total, declared = math.fsum(flows.values()), metadata.get("TOTAL OD FLOW")
    if declared and not math.isclose(declared.amount("total"), total, rel_tol=TOTAL_TOLERANCE, abs_tol=0.5):
        declared.refuse(
            f"the flows sum to {total:.10g}, not {declared.text}. If they are right, remove this line"
        )
    return [Trip(*pair, 0.0, flow) for pair, flow in flows.items() if flow]


class _Text(NamedTuple):
    """A line, or a part of one, with its place for errors."""

    path: FilePath
    line: int
    text: str

    def refuse(self, cause: str) -> NoReturn:
        raise ValueError(f"{self.path}, line {self.line}: {cause}") from None

    def part(self, text: str) -> "_Text":
        return self._replace(text=text.strip())

    def amount(self, name: str) -> float:
        try:
            number = float(self.text)
        except ValueError:
            self.refuse(f"the {name} must be a number such as 1234.5, got {self.text!r}")
        if not 0 <= number < math.inf:
            self.refuse(f"the {name} must be finite and not negative, got {self.text!r}")
        return number

    def whole(self, name: str, most: int | None = None) -> int:
        number = self.amount(name)
        if not number.is_integer() or not 1 <= number <= (most or math.inf):
            self.refuse(
                f"the {name} must be a whole number from 1 to {most or 'any size'}, got {self.text!r}"
            )
        return int(number)


def _read(path: FilePath) -> tuple[dict[str, _Text], list[_Text]]:
    """The values of the `<KEY> value` lines, and the lines after them, without comments or blanks."""
    # A stray byte can only be in a comment: in a number it is refused with its line.
    raw = Path(path).read_text(encoding="utf-8-sig", errors="replace").split("\n")
    every = (_Text(path, number, text.partition("~")[0].strip()) for number, text in enumerate(raw, 1))
    lines = [line for line in every if line.text]
    metadata: dict[str, _Text] = {}
    for position, line in enumerate(lines):
        if not (entry := re.fullmatch(r"<([^>]*)>(.*)", line.text)):
            line.refuse(
                "a TNTP file is UTF-8 text that has '<KEY> value' lines up to '<END OF METADATA>', "
                f"but this line reads {line.text[:60]!r}"
            )
        if (key := " ".join(entry[1].upper().split())) == "END OF METADATA":
            return metadata, lines[position + 1 :]
        metadata[key] = line.part(entry[2])
    raise ValueError(f"{path}, line {len(raw)}: the file ends before '<END OF METADATA>'")
