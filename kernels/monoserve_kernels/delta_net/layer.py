"""One delta net layer, from its projected tokens to the input of its last projection."""

from monoserve_kernels.delta_net.twin import delta_net_twin
from monoserve_kernels.operation import Operation

delta_net = Operation(delta_net_twin, delta_net_twin)
