"""A trainer that sends weights as vLLM's does. Run as a program, it does so through `monoserve.as_vllm`."""

import socket
import sys
from pathlib import Path

from safetensors.torch import load_file

from monoserve.device.group import Group
from monoserve.runner.weight_transfer import send
from tests.operate.traffic import in_background
from tests.servers import Server

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_NET": "Socket"}
LOOPBACK |= {"NCCL_RAS_ENABLE": "0"}  # it would listen on a fixed port


def init_info(**fields):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    return {"master_address": "127.0.0.1", "master_port": port, "rank_offset": 1, "world_size": 2} | fields


def announce(weights, **fields):
    info = {"names": list(weights), "shapes": [list(tensor.shape) for tensor in weights.values()]}
    info["dtype_names"] = [str(tensor.dtype).removeprefix("torch.") for tensor in weights.values()]
    return {"update_info": info | fields}


class Trainer:
    """On the CPU, in the test's own process."""

    def __init__(self, server, **fields):
        self.server, self.group, info = server, Group("cpu", 60), init_info(**fields)
        joining = in_background(server.call, "/init_weight_transfer_engine", {"init_info": info})
        self.group.join("127.0.0.1", info["master_port"], 0, 2)
        self.joined = joining.result()

    def send(self, weights, buffer_bytes=0, body=None):
        """Returns the status and the reply."""
        fields = {"packed": True, "packed_buffer_size_bytes": buffer_bytes} if buffer_bytes else {}
        reply = in_background(self.server.call, "/update_weights", body or announce(weights, **fields))
        send(self.group, weights.values(), buffer_bytes)
        return reply.result()

    def update(self, weights, buffer_bytes=0, body=None, **finish):
        self.server.post("/start_weight_update")
        status, reply = self.send(weights, buffer_bytes, body)
        assert status == 200, reply
        return self.server.post("/finish_weight_update", finish)


def main(url, device):
    """Each line of the input is a checkpoint's folder, a buffer's size or 0, and `finish` or `stall`."""
    import monoserve.as_vllm  # noqa: F401, I001
    from vllm.distributed.weight_transfer.nccl_engine import NCCLWeightTransferEngine

    server, info = Server(url), init_info()
    joining = in_background(server.post, "/init_weight_transfer_engine", {"init_info": info})
    group = NCCLWeightTransferEngine.trainer_init(info)
    joining.result()

    def send_part(pairs, packing, count=None):
        reply = in_background(server.post, "/update_weights", announce(dict(pairs), **packing))
        NCCLWeightTransferEngine.trainer_send_weights(iter(pairs[:count]), {"group": group} | packing)
        return reply

    for folder, size, end in map(str.split, sys.stdin):
        pairs = [
            pair for file in sorted(Path(folder).glob("*.safetensors")) for pair in load_file(file, device).items()
        ]
        packing = {"packed": True, "packed_buffer_size_bytes": int(size)} if int(size) else {}
        server.post("/start_weight_update")
        send_part(pairs[:5], packing).result()
        if end == "stall":
            send_part(pairs[5:], packing, count=2)
        else:
            send_part(pairs[5:], packing).result()
            server.post("/finish_weight_update")
        print("sent", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
