"""What connectors require of the engine. It is in `core` because the runner, which lies below them, reads it too."""

from dataclasses import dataclass

from monoserve.core.errors import StartupError


@dataclass(frozen=True)
class Needs:
    """The features that connectors need before the engine is built. Each has a cost, so all are off by default."""

    exportable_pool: bool = False  # other processes can map the KV pool
    checksum: bool = False  # a checksum of the weights is computed
    hidden_layers: tuple[int, ...] = ()  # rising; layer i is the residual stream after i decoder layers
    evicted_blocks: bool = False  # the connector keeps evicted pages, and can load them back

    def __or__(self, other: "Needs") -> "Needs":
        if self.hidden_layers and other.hidden_layers not in ((), self.hidden_layers):
            raise StartupError(
                f"one connector wants the hidden states of layers {self.hidden_layers} and another those of "
                f"{other.hidden_layers}; they must agree"
            )
        return Needs(**{name: value or getattr(other, name) for name, value in vars(self).items()})
