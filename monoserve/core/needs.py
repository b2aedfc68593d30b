from dataclasses import dataclass

from monoserve.core.errors import StartupError


@dataclass(frozen=True)
class Needs:
    """What connectors ask of the engine before it is built. Each has a cost, so none is on without them."""

    exportable_pool: bool = False  # other processes can map the KV pool
    checksum: bool = False  # of the weights
    hidden_layers: tuple[int, ...] = ()  # rising; layer i is the residual stream after i decoder layers
    evicted_blocks: bool = False  # it keeps them, and can bring them back

    def __or__(self, other: "Needs") -> "Needs":
        if self.hidden_layers and other.hidden_layers not in ((), self.hidden_layers):
            raise StartupError(
                f"one connector wants the hidden states of layers {self.hidden_layers} and another those of "
                f"{other.hidden_layers}; they must agree"
            )
        return Needs(**{name: value or getattr(other, name) for name, value in vars(self).items()})
