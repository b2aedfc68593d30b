from dataclasses import dataclass


@dataclass(frozen=True)
class Needs:
    """What connectors ask of the runner before it is built. Each has a cost, so none is on without them."""

    exportable_pool: bool = False  # other processes can map the KV pool
    checksum: bool = False  # of the weights

    def __or__(self, other: "Needs") -> "Needs":
        return Needs(**{name: value or getattr(other, name) for name, value in vars(self).items()})
