"""A tiny model with random weights, and a tokenizer that knows only the words it will meet."""

from collections.abc import Iterable
from pathlib import Path

import torch
from tokenizers import Regex, Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, Qwen3Config, Qwen3ForCausalLM
from transformers.utils import logging

from metaharness_rl.recipe import Scratch

PAD, UNKNOWN, END, REPLY = SPECIAL = "<pad>", "<unk>", "<end>", "<reply>"
WORD = r"\n|\w+|[^\w\s]"
NUMBERS = 50  # always known: a room that training lacks may have more drawers than any in it
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{% if message.role == 'assistant' %}<reply>{{ message.content }}<end>"
    "{% else %}{{ message.content }}{{ '\\n' }}{% endif %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}<reply>{% endif %}"
)


def build(texts: Iterable[str], size: Scratch, folder: Path, seed: int) -> None:
    """Save an ordinary Hugging Face folder."""
    tokenizer = _tokenizer(texts, size.context)
    config = Qwen3Config(
        vocab_size=len(tokenizer),
        hidden_size=size.hidden,
        intermediate_size=size.intermediate,
        num_hidden_layers=size.layers,
        num_attention_heads=size.heads,
        num_key_value_heads=size.heads,
        head_dim=size.hidden // size.heads,
        max_position_embeddings=size.context,
        initializer_range=size.init_range,
        tie_word_embeddings=True,
        pad_token_id=tokenizer.pad_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = Qwen3ForCausalLM(config)
    logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _tokenizer(texts: Iterable[str], context: int) -> PreTrainedTokenizerFast:
    splitter = pre_tokenizers.Split(Regex(WORD), "removed", invert=True)
    chunks = {chunk for text in texts for chunk in text.split()}
    words = {word for chunk in chunks for word, _ in splitter.pre_tokenize_str(chunk)}
    known = dict.fromkeys([*SPECIAL, "\n", *map(str, range(NUMBERS)), *sorted(words)])
    backend = Tokenizer(models.WordLevel({word: id for id, word in enumerate(known)}, UNKNOWN))
    backend.pre_tokenizer = splitter
    return PreTrainedTokenizerFast(  # type: ignore[no-untyped-call]
        tokenizer_object=backend,
        pad_token=PAD,
        unk_token=UNKNOWN,
        eos_token=END,
        extra_special_tokens=[REPLY],
        chat_template=CHAT_TEMPLATE,
        model_max_length=context,
        model_input_names=["input_ids", "attention_mask"],
    )
