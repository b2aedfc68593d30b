"""What a model declares about each layer's MLP or experts. Buffers, cost estimates and tensor names derive from it."""

from dataclasses import dataclass

from monoserve_kernels.products.projection import Gate


@dataclass(frozen=True)
class Mixture:
    """Describes a mixture of experts."""

    experts: int
    top_k: int
    inner_size: int
    renormalize: bool  # whether the weights of a token's chosen experts are scaled to add up to one
    module: str = "mlp"  # the checkpoint's name for the block
    matrices: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")  # its names for an expert's matrices
    interleaved: bool = False  # the gate's and the up projection's outputs alternate in the fused gate_up_proj
    transposed: bool = False  # fused floats are [experts, inputs, outputs]


@dataclass(frozen=True)
class FeedForwardSpec:
    """Describes what follows attention in one layer."""

    mlp_size: int = 0  # 0 if the layer has no dense MLP
    mixture: Mixture | None = None
    gate: Gate = "silu"
    layer_input_size: int = 0  # of the token's embedding for this layer alone, which a further block mixes in

    @property
    def active_size(self) -> int:
        """Returns the number of inner values that one token computes."""
        routed = self.mixture.top_k * self.mixture.inner_size if self.mixture else 0
        return self.mlp_size + routed + self.layer_input_size
