"""Works out a GPU's peak FLOP/s and memory bandwidth from the attributes that it reports."""

import torch

from monoserve.device.driver import checked

# Dense 16-bit FLOPs of a multiprocessor in one cycle, by compute capability. GeForce cards manage half.
_FLOPS_PER_CYCLE = {(8, 0): 2048, (8, 6): 1024, (8, 9): 1024, (9, 0): 4096, (10, 0): 8192, (12, 0): 1024}


def peak_rates(device: torch.device) -> tuple[float, float]:
    """Returns FLOPs and bytes a second, at the highest clocks. Each is 0 where it is not known, as for a CPU."""
    if device.type != "cuda":
        return 0, 0
    from cuda.bindings import driver

    card = checked(driver.cuDeviceGet(torch.cuda.current_device()))
    multiprocessors, kilohertz, memory_kilohertz, bus_bits = (
        checked(driver.cuDeviceGetAttribute(getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), card))
        for name in ("MULTIPROCESSOR_COUNT", "CLOCK_RATE", "MEMORY_CLOCK_RATE", "GLOBAL_MEMORY_BUS_WIDTH")
    )
    per_cycle = _FLOPS_PER_CYCLE.get(torch.cuda.get_device_capability(), 0)
    if "GeForce" in torch.cuda.get_device_name():
        per_cycle //= 2
    return multiprocessors * kilohertz * 1e3 * per_cycle, 2 * memory_kilohertz * 1e3 * bus_bits / 8
