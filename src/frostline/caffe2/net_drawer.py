"""Draw a net as a `pydot.Dot` graph. Making a picture of one needs Graphviz."""

from typing import Any

from frostline.errors import extra

OP_STYLE = {"shape": "box", "style": "filled", "color": "#0F9D58", "fontcolor": "#FFFFFF"}
BLOB_STYLE = {"shape": "octagon"}


def GetPydotGraph(operators_or_net: Any, name: str | None = None, rankdir: str = "LR") -> Any:
    """Return a graph of the operators and blobs. An overwritten blob has a node for each value."""
    drawing = _Drawing(operators_or_net, name, rankdir)
    latest: dict[str, str] = {}
    for op, node in drawing.operators:
        for blob in op.input:
            if blob not in latest:
                latest[blob] = drawing.add_node(blob, BLOB_STYLE)
            drawing.add_edge(latest[blob], node)
        for blob in op.output:
            latest[blob] = drawing.add_node(blob, BLOB_STYLE)
            drawing.add_edge(node, latest[blob])
    return drawing.graph


def GetPydotGraphMinimal(
    operators_or_net: Any,
    name: str | None = None,
    rankdir: str = "LR",
    minimal_dependency: bool = False,
) -> Any:
    """Return a graph of the operators alone. `minimal_dependency` leaves out each edge that a
    longer path implies."""
    drawing = _Drawing(operators_or_net, name, rankdir)
    writers: dict[str, str] = {}
    ancestors: dict[str, set[str]] = {}
    for op, node in drawing.operators:
        parents = dict.fromkeys(writers[blob] for blob in op.input if blob in writers)
        implied = {ancestor for parent in parents for ancestor in ancestors[parent]}
        for parent in parents:
            if not (minimal_dependency and parent in implied):
                drawing.add_edge(parent, node)
        ancestors[node] = implied.union(parents)
        writers.update(dict.fromkeys(op.output, node))
    return drawing.graph


class _Drawing:
    """Starts with a node for each operator. Nodes are numbered, so that any text can be a label."""

    def __init__(self, source: Any, name: str | None, rankdir: str) -> None:
        self._pydot, self._count = extra("pydot", "pydot", "Drawing a net"), 0
        source = source.Proto() if hasattr(source, "Proto") else source
        name = name or getattr(source, "name", "") or "unnamed"
        self.graph = self._pydot.Dot(name, rankdir=rankdir)
        self.operators = [
            (op, self.add_node(f"{op.name}/{op.type} (op#{number})".lstrip("/"), OP_STYLE))
            for number, op in enumerate(getattr(source, "op", source))
        ]

    def add_node(self, label: str, style: dict[str, str]) -> str:
        self._count += 1
        node, escaped = f"n{self._count}", label.replace("\\", "\\\\").replace('"', '\\"')
        self.graph.add_node(self._pydot.Node(node, label=f'"{escaped}"', **style))
        return node

    def add_edge(self, start: str, end: str) -> None:
        self.graph.add_edge(self._pydot.Edge(start, end))
