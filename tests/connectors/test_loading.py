"""From flags, in both spellings, to connectors."""

import argparse
import json
import re
import shlex
import socket
from pathlib import Path

import pytest

from monoserve import LLM
from monoserve.connectors import Connector, Needs
from monoserve.connectors.vllm_config import fold_configs
from monoserve.core.errors import StartupError
from monoserve.core.flags import add_flags, parse_settings
from tests.engines import load

DOCS = Path(__file__).parents[2] / "docs"
EVENTS = {"enable_kv_cache_events": True}


def fold(*flags):
    add_flags(parser := argparse.ArgumentParser())
    return fold_configs(parse_settings(parser, list(flags)))


def documented(page):
    commands = re.findall(r"```sh\nmonoserve serve (.*?)\n(?:```|curl)", (DOCS / page).read_text(), re.DOTALL)
    return [fold(*shlex.split(command.replace("\\\n", ""))) for command in commands]


def entry(name, **extra):
    return {"kv_connector": name, "kv_role": "kv_both", "kv_connector_extra_config": extra}


def test_the_documented_commands_mean_what_they_say():
    for folded in (ours_and_vllms := documented("hidden-states.md")):
        assert (folded.settings.hidden_states_dir, folded.settings.hidden_states_layers) == (
            "/tmp/states",
            (2, 18, 33, 36),
        )
    assert len(ours_and_vllms) == 2
    own, multi = documented("extending.md")
    assert own.own == [("my_module:MeanState", {"layer": 2})]
    assert multi.settings.kv_offload_gb == 64e9 / 2**30 and multi.nixl_config["kv_role"] == "kv_both"
    tier, events = documented("kv-cache.md")
    assert tier.settings.kv_offload_gb == 64 and events.settings.kv_events_config["topic"].startswith("kv@")


def test_other_spellings(tmp_path):
    (config := tmp_path / "config.yaml").write_text("hidden-states-layers: [18, 2]\nkv-offload-gb: 1.5\n")
    for flags in (
        ["--config", str(config)],
        ["--hidden-states-layers", "18", "2", "--kv-offloading-size", "1.5"],
        ["--hidden_states_layers=18, 2,2", "--kv_offload_gb=1.5"],
    ):
        settings = fold("model", *flags).settings
        assert (settings.hidden_states_layers, settings.kv_offload_gb) == ((2, 18), 1.5)


def test_the_policy_at_the_top_of_a_list_is_nixls():
    config = entry("MultiConnector", connectors=[entry("NixlConnector")]) | {"kv_load_failure_policy": "fail"}
    assert fold("model", "--kv-transfer-config", json.dumps(config)).nixl_config["kv_load_failure_policy"] == "fail"


class WantsLayerOne(Connector):
    needs = Needs(hidden_layers=(1,))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hidden_states_dir": "."}, "--hidden-states-layers 0,1,2 is usual"),
        ({"hidden_states_layers": 1}, "with --hidden-states-dir"),
        ({"hidden_states_dir": ".", "hidden_states_layers": "1,3"}, "layer 3: ids run from 0, the embedding, to 2"),
        ({"hidden_states_dir": ".", "hidden_states_layers": -1}, "no hidden states of layer -1"),
        ({"hidden_states_dir": ".", "hidden_states_layers": "1,x"}, "--hidden-states-layers cannot be"),
        ({"hidden_states_dir": __file__, "hidden_states_layers": 1}, "must be a folder that can be written to"),
        ({"hidden_states_writers": 0}, "--hidden-states-writers cannot be 0"),
        ({"speculative_config": {"method": "extract_hidden_states"}}, "draft_model_config"),
        ({"kv_transfer_config": entry("ExampleHiddenStatesConnector", allow_custom_save_path=True)}, "server alone"),
        ({"kv_transfer_config": entry("ExampleHiddenStatesConnector", path="x")}, "unknown field `path`"),
        ({"kv_transfer_config": entry("LMCacheConnectorV1")}, "no kv_connector 'LMCacheConnectorV1'; choose from"),
        ({"kv_transfer_config": entry("MultiConnector")}, "`connectors`"),
        ({"kv_transfer_config": entry("MultiConnector", connectors=[entry("NixlConnector")] * 2)}, "twice"),
        ({"kv_transfer_config": entry("OffloadingConnector", cpu_bytes_to_use=2**30), "kv_offload_gb": 2}, "drop one"),
        ({"kv_offload_gb": "nan"}, "--kv-offload-gb cannot be"),
        ({"kv_offload_gb": 1e-9}, "less than one page"),
        ({"kv_offload_gb": 1e6}, "more than the host has free"),
        ({"kv_offload_gb": 1, "enable_prefix_caching": False}, "drop --no-enable-prefix-caching"),
        ({"kv_events_config": EVENTS | {"port": 1}}, "unknown field `port`"),
        ({"kv_events_config": EVENTS | {"endpoint": "127.0.0.1:5557"}}, "cannot use '127.0.0.1:5557'"),
        ({"kv_events_config": EVENTS | {"endpoint": "ipc://\udc80"}}, "--kv-events-config"),
        ({"connector": "Mine"}, "package.module:Class"),
        ({"connector": "nowhere:Mine"}, "is it on PYTHONPATH"),
        ({"connector": "pathlib:Path"}, "must be a subclass"),
        ({"kv_transfer_config": entry(f"{__name__}:WantsLayerOne", colour=1)}, "could not be made"),
        ({"connector": f"{__name__}:WantsLayerOne", "hidden_states_dir": ".", "hidden_states_layers": 2}, "agree"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_start_says_why(tiny, settings, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(StartupError, match=re.escape(message)):
        load(tiny, **settings)


def test_a_replay_port_that_is_taken_says_so(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(StartupError, match="already in use"):
        replay = f"tcp://127.0.0.1:{taken.getsockname()[1]}"
        load(tiny, kv_events_config=EVENTS | {"endpoint": "tcp://127.0.0.1:*", "replay_endpoint": replay})


def test_an_llm_gives_its_port_back_when_it_fails_to_start_and_when_it_closes(tiny):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        replay = f"tcp://127.0.0.1:{probe.getsockname()[1]}"
    config = EVENTS | {"endpoint": "tcp://127.0.0.1:*", "replay_endpoint": replay}
    with pytest.raises(StartupError, match="less than one page") as failure:
        LLM(tiny, device="cpu", kv_events_config=config, kv_offload_gb=1e-9)
    for _ in range(2):
        with LLM(tiny, device="cpu", kv_events_config=config) as llm:
            assert llm.generate([[1]])
    del failure  # until now, it kept all that the first had made
