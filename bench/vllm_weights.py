"""Gives vLLM random weights of the distribution that monoserve's `--load-format dummy` has.

  vllm serve MODEL --load-format normal --worker-extension-cls bench.vllm_weights.Extension

vLLM's own dummy weights, norm gains included, lie within 0.001 of zero. That changes which experts are picked and how
much power the card draws.
"""

from typing import Any

import torch
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

_SPREAD = 0.02


class Extension:
    """Adds nothing to the worker. Naming it makes the worker import this module before it loads the model."""


class NormalLoader(BaseModelLoader):  # type: ignore[misc]
    def download_model(self, model_config: Any) -> None:
        """There are no files."""

    @torch.no_grad()
    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        device = next(weight.device for weight in model.parameters() if not weight.is_meta)
        generator = torch.Generator(device).manual_seed(model_config.seed)
        # By name, since loading replaces parameters. Scales, which have other names, keep their defaults.
        for name in [name for name, _ in model.named_parameters() if name.endswith("weight")]:
            weight: Any = model.get_parameter(name)
            mean = 1.0 if name.endswith("norm.weight") else 0.0
            if weight.is_meta:  # under --quantization: its loader takes 16-bit values, and quantises them
                values = torch.empty(weight.shape, dtype=weight.dtype, device=device)
                weight.weight_loader(weight, values.normal_(mean, _SPREAD, generator=generator))
            else:
                weight.normal_(mean, _SPREAD, generator=generator)

    def load_model(self, *args: Any, **kwargs: Any) -> Any:
        model = super().load_model(*args, **kwargs)
        # Read back after all of vLLM's processing, so that the log shows what will run.
        last = model.model.layers[-1]
        readings = [_describe(name, module) for name, module in last.named_modules() if hasattr(module, "weight")]
        print(f"Normal weights, in the last layer: {'; '.join(readings)}", flush=True)
        return model


def _describe(name: str, module: Any) -> str:
    values = module.weight.float() * getattr(module, "weight_scale", 1)
    return f"{name} {str(module.weight.dtype).removeprefix('torch.')} N({values.mean():.2f}, {values.std():.3f})"


register_model_loader("normal")(NormalLoader)
