"""A network on chip: two one-way tori over a floor plan, with dimension-ordered routing."""

from itertools import product
from typing import TYPE_CHECKING, Annotated, Literal, Self, get_args

from pydantic import Field, model_validator

from hwspecs.support.records import Model
from hwspecs.support.units import Bytes, BytesPerCycle, Cycles, Share

if TYPE_CHECKING:
    import networkx

Position = tuple[int, int]
Network = Literal["reads", "writes"]
Link = tuple[Network, Position, Position]
Routing = Annotated[str, Field(pattern=r"^([+-]x[+-]y|[+-]y[+-]x)$")]
Side = Annotated[int, Field(ge=1, le=64)]


class Noc(Model):
    """Routers on a `size` grid. Cores sit where `columns` cross `rows`, and DRAM banks at `banks`."""

    size: tuple[Side, Side]
    columns: tuple[int, ...] = Field(min_length=1)
    rows: tuple[int, ...] = Field(min_length=1)
    banks: tuple[Position, ...] = Field(min_length=1, max_length=64)
    reads: Routing = Field(description='The order and direction of travel for loads, such as "+x+y"')
    writes: Routing = Field(description="The same for stores and messages")
    link: BytesPerCycle = Field(description="One flit a cycle")
    multicast: BytesPerCycle = Field(description="What one multicast sustains")
    packet: Bytes = Field(description="The most data behind one header flit")
    hop: Cycles
    message: Cycles = Field(description="The fixed cost of a core-to-core write and its barrier")
    contended_efficiency: Share = Field(1.0, description="Of a link that several cores use: back-pressure")

    @model_validator(mode="after")
    def _on_the_grid(self) -> Self:
        width, height = self.size
        for x, y in (*self.banks, *((x, 0) for x in self.columns), *((0, y) for y in self.rows)):
            if not (0 <= x < width and 0 <= y < height):
                raise ValueError(f"position ({x}, {y}) is off the {width} x {height} grid. Enlarge 'size'.")
        return self

    def position(self, core: int, columns: int | None = None) -> Position:
        """Where a core sits, when cores fill rows of `columns` (default: the whole width) in turn."""
        row, column = divmod(core, columns or len(self.columns))
        return self.columns[column], self.rows[row]

    def route(self, network: Network, source: Position, target: Position) -> list[Link]:
        """The links that a packet crosses. Links are one-way, so going back is nearly a lap."""
        links: list[Link] = []
        here = source
        for axis in getattr(self, network)[1::2]:
            while here["xy".index(axis)] != target["xy".index(axis)]:
                links.append((network, here, here := self.neighbour(network, here, axis)))
        return links

    def graph(self) -> "networkx.MultiDiGraph[Position]":
        """The floor plan. A node's `kind` is core, dram or router; an edge's key is its network."""
        import networkx

        graph: networkx.MultiDiGraph[Position] = networkx.MultiDiGraph()
        for here in ((x, y) for x in range(self.size[0]) for y in range(self.size[1])):
            is_core = here[0] in self.columns and here[1] in self.rows
            graph.add_node(here, kind="dram" if here in self.banks else "core" if is_core else "router")
            for network, axis in product(get_args(Network), "xy"):
                graph.add_edge(here, self.neighbour(network, here, axis), key=network, bytes_per_cycle=self.link)
        return graph

    def neighbour(self, network: Network, here: Position, axis: str) -> Position:
        """The next router along "x" or "y"."""
        step = 1 if f"+{axis}" in getattr(self, network) else -1
        if axis == "x":
            return (here[0] + step) % self.size[0], here[1]
        return here[0], (here[1] + step) % self.size[1]
