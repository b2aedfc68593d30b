"""Builds an engine from settings, with the tokenizer, the template and the grammars of its model."""

import operator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial, reduce
from pathlib import Path

from monoserve.connectors.build import build_connectors
from monoserve.core.errors import StartupError
from monoserve.core.memory_budget import MemoryBudget
from monoserve.core.needs import Needs
from monoserve.core.piece_cache import PieceCache
from monoserve.core.settings import Settings
from monoserve.core.speculation import read_speculation
from monoserve.device.choice import choose_device
from monoserve.device.group import import_nccl
from monoserve.device.peaks import peak_rates
from monoserve.engine.adapters import Adapters
from monoserve.engine.admission import Admission
from monoserve.engine.control import Control
from monoserve.engine.engine import Engine
from monoserve.engine.loops import load_loop
from monoserve.engine.meter import Meter
from monoserve.engine.tiers import count_in_tiers, tiers_among
from monoserve.engine.view import View
from monoserve.media.reader import ImageReader
from monoserve.models.checkpoint import Checkpoint
from monoserve.models.config import ModelConfig
from monoserve.models.cost import CostModel
from monoserve.models.draft_source import find_target
from monoserve.models.find_vision import with_vision
from monoserve.models.registry import read_config
from monoserve.observe.metrics import AdapterLoad, Load, Metrics
from monoserve.observe.phases import end_phase
from monoserve.observe.profile_options import read_profiler_config
from monoserve.observe.profiler import Profiler
from monoserve.runner.build import build_executor, choose_share
from monoserve.runner.executor import Executor
from monoserve.runner.parallel.build import RankZero
from monoserve.runner.speculation.build import choose_drafter
from monoserve.runner.step_time import Rates, StepTimeModel
from monoserve.runner.weight_transfer import WeightTransferConfig, read_weight_transfer
from monoserve.scheduler.scheduler import Scheduler
from monoserve.text.chat_format import read_chat_format
from monoserve.text.chat_template import ChatTemplate
from monoserve.text.control_tokens import ControlTokens
from monoserve.text.generation_config import GenerationConfig
from monoserve.text.grammars.compiler import GrammarCompiler
from monoserve.text.grammars.options import read_options
from monoserve.text.harmony_prompt import HarmonyTemplate
from monoserve.text.replies.reply_format import ReplyFormat
from monoserve.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class LoadedModel:
    settings: Settings
    weight_transfer: WeightTransferConfig | None
    config: ModelConfig
    engine: Engine
    control: Control
    tokenizer: Tokenizer
    chat_template: ChatTemplate | HarmonyTemplate
    control_tokens: ControlTokens
    generation_config: GenerationConfig
    reply_format: ReplyFormat
    grammars: GrammarCompiler
    budget: MemoryBudget
    pieces: PieceCache
    compact_json: bool  # unless a request says otherwise
    images: ImageReader | None  # None if `config.why_no_images` says so
    text_folder: Path  # has the tokenizer's files

    @property
    def max_model_len(self) -> int:
        return self.engine.executor.capacity.max_model_len

    def close(self) -> None:
        """Ends every thread and gives all memory back. It blocks, and is for an engine that has stopped."""
        self.control.close()
        self.grammars.close()


def load_model(settings: Settings, is_offline: bool = False, owns_process: bool = False) -> LoadedModel:
    """Checks whatever is quick to check before it loads the weights.

    `owns_process` promises that the engine will run on this thread, and that nothing else in the process uses the GPU.
    """
    loop = load_loop(settings.engine.engine_loop)
    if settings.parallel.node_rank:
        raise StartupError("on a machine with a --node-rank above 0, run `monoserve serve`")
    settings, checkpoint = find_target(settings)
    source, speculation = settings.source, read_speculation(settings.speculation)
    config = read_config(checkpoint.folder, settings.model.hf_overrides)
    end_phase("config")
    text_folder = Checkpoint(source.tokenizer, source).folder if source.tokenizer else checkpoint.folder
    tokenizer = Tokenizer(text_folder)
    generation_config = GenerationConfig(checkpoint.folder, settings.text, config.vocab_size)
    compact_json, reasoning_parser = read_options(settings.text)
    chat_template, reply_format, control_tokens = read_chat_format(
        text_folder, tokenizer, settings.text, reasoning_parser
    )
    ends = {token for token in map(tokenizer.special_token, reply_format.ends) if token is not None}
    named = config.eos_tokens | generation_config.eos_tokens | tokenizer.eos_tokens | ends
    never = set(map(tokenizer.special_token, reply_format.never_ends))
    eos_tokens = frozenset(token for token in named if 0 <= token < config.vocab_size and token not in never)
    config = replace(config, eos_tokens=eos_tokens)  # a later checkpoint may name any of these
    config = with_vision(config, checkpoint, settings)
    images = ImageReader(config.vision.processor, tokenizer, settings.images.pixel_limit) if config.vision else None
    end_phase("tokenizer")
    on_gpu, profiler_config = choose_device(settings.model.device).type == "cuda", settings.observe.profiler_config
    profiler = Profiler(read_profiler_config(profiler_config, on_gpu), on_gpu)
    if (weight_transfer := read_weight_transfer(settings.engine.weight_transfer_config)) and on_gpu and not is_offline:
        import_nccl()  # a trainer would learn that it is lacking only after a long wait
    adapters = Adapters(settings)
    drafter_builder = choose_drafter(speculation, source, config, text_folder)
    share = choose_share(config, settings, drafter_builder)

    # An LLM's caller may try again after a failure, and needs the ports and the memory back while it holds the error.
    with ExitStack() as undo:
        rank_0 = RankZero(settings, share, undo) if share.num_ranks > 1 else None
        budget = MemoryBudget() if is_offline else MemoryBudget(settings.server.request_memory_bytes)
        grammars = GrammarCompiler(tokenizer, config.vocab_size, eos_tokens, settings.text.grammar_timeout, budget)
        undo.callback(grammars.close)
        memory = undo.enter_context(ExitStack())  # it outlasts the connectors, which may have registered it
        connectors = build_connectors(settings, config, on_gpu, is_offline, undo)
        needs = reduce(operator.or_, (connector.needs for connector in connectors), Needs())
        # A thread that waited for the whole GPU, as a connector's or NCCL's may, would spoil a capture.
        defers_graphs = owns_process and not connectors and not weight_transfer
        if rank_0:
            executor, cost, drafter, tower = rank_0.build(checkpoint, config, needs, drafter_builder, memory)
        else:
            executor, cost, drafter, tower = build_executor(
                checkpoint, config, settings, needs, drafter_builder, memory, defers_graphs
            )
        profiler.others = executor.others
        undo.callback(adapters.close)
        adapters.attach(executor.control)
        grammars.vocabulary.result()
        end_phase("grammars")
        admission = Admission(
            executor.capacity, config.vocab_size, eos_tokens, settings.model.seed, tokenizer, reply_format, tower
        )
        tiers = tiers_among(connectors)
        rates = Rates.of(executor.device)
        scheduler = Scheduler(
            executor.capacity,
            settings.scheduler,
            StepTimeModel(rates, cost, drafter_builder.cost, settings.model.cpu_offload_gb, share.tp, share.pp),
            captures=bool(needs.hidden_layers),
            adapter_slots=settings.adapters.max_loras,
            drafter=drafter,
            tier_lookup=partial(count_in_tiers, tiers) if tiers else None,
            tower=tower,
        )
        meter = _make_meter(settings, cost, executor, scheduler)
        meter.metrics.budget = budget
        timeout_s = settings.engine.stall_timeout
        engine = Engine(scheduler, executor, adapters, admission, loop, meter, profiler, timeout_s, connectors)
        for connector in connectors:
            connector.attach(View(engine, images, budget))
        undo.pop_all()
    control = Control(engine)
    return LoadedModel(
        settings,
        weight_transfer,
        config,
        engine,
        control,
        tokenizer,
        chat_template,
        control_tokens,
        generation_config,
        reply_format,
        grammars,
        budget,
        PieceCache(executor.capacity.max_model_len if settings.scheduler.enable_prefix_caching else 0),
        compact_json,
        images,
        text_folder,
    )


def _make_meter(settings: Settings, cost: CostModel, executor: Executor, scheduler: Scheduler) -> Meter:
    capacity, caching = executor.capacity, settings.scheduler.enable_prefix_caching

    def load() -> Load:
        table, usage = scheduler.table, 1 - scheduler.cache.pool.num_available / capacity.num_blocks
        counts, hidden_usage = (len(table.running), table.num_waiting), scheduler.ring.usage if scheduler.ring else 0
        return Load(*counts, usage, table.num_preemptions, table.fetch_stages, hidden_usage)

    cache_config = {
        "block_size": capacity.block_size,
        "num_gpu_blocks": capacity.num_blocks // len(capacity.policies),  # of every layer, as routers count them
        "cache_dtype": settings.model.kv_cache_dtype,
        "enable_prefix_caching": caching,
        "gpu_memory_utilization": settings.capacity.gpu_memory_utilization,
    }
    metrics = Metrics(settings.model_names[0], capacity.max_model_len, cache_config, peak_rates(executor.device), load)
    metrics.num_gpus = settings.parallel.num_ranks
    if settings.adapters.enable_lora:
        metrics.adapter_load = lambda: AdapterLoad(settings.adapters.max_loras, *scheduler.table.adapter_names)
    if scheduler.speculation:
        metrics.drafts = scheduler.speculation.tally
    return Meter(metrics, cost, capacity.block_size, caching=caching, logs=not settings.observe.disable_log_stats)
