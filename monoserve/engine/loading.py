"""From settings to an engine and the text side that belongs to its model."""

from dataclasses import dataclass

from monoserve.core.settings import Settings
from monoserve.engine.admission import Admission
from monoserve.engine.engine import Engine
from monoserve.engine.loops import load_loop
from monoserve.models.checkpoint import Checkpoint
from monoserve.models.config import ModelConfig, read_config
from monoserve.runner.loading import load_runner
from monoserve.scheduler.scheduler import Scheduler
from monoserve.text.chat_template import ChatTemplate
from monoserve.text.generation_config import GenerationConfig
from monoserve.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class LoadedModel:
    config: ModelConfig
    engine: Engine
    tokenizer: Tokenizer
    chat_template: ChatTemplate
    generation_config: GenerationConfig

    @property
    def max_model_len(self) -> int:
        return self.engine.runner.capacity.max_model_len


def load_model(settings: Settings) -> LoadedModel:
    """Whatever is quick to check comes before the weights."""
    source = settings.source
    loop = load_loop(settings.engine.engine_loop)
    checkpoint = Checkpoint(source.model, source)
    config = read_config(checkpoint.folder, settings.model.hf_overrides)
    text_folder = Checkpoint(source.tokenizer, source).folder if source.tokenizer else checkpoint.folder
    tokenizer = Tokenizer(text_folder)
    chat_template = ChatTemplate(text_folder, tokenizer.named_tokens, settings.text)
    generation_config = GenerationConfig(checkpoint.folder, settings.text)

    runner = load_runner(checkpoint, config, settings.model, settings.capacity)
    eos_tokens = config.eos_tokens | generation_config.eos_tokens | tokenizer.eos_tokens
    admission = Admission(runner.capacity, config.vocab_size, eos_tokens, settings.model.seed)
    scheduler = Scheduler(runner.capacity, settings.scheduler)
    engine = Engine(scheduler, runner, admission, loop, settings.engine.stall_timeout)
    return LoadedModel(config, engine, tokenizer, chat_template, generation_config)
