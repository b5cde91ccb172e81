"""Tiny random models, made and saved by transformers."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

transformers.logging.disable_progress_bar()

MARKERS = ["<|end|>", "<|role|>", "<|text|>"]
TOKENS, HEAD_ROWS = 280, 301
TEMPLATE = """\
{% for message in messages %}
<|role|>{{ message.role }}<|text|>{{ message.content }}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}<|role|>assistant<|text|>{% endif %}"""

# No size fills a whole tile or group.
SIZES = {
    "vocab_size": HEAD_ROWS,
    "hidden_size": 72,
    "intermediate_size": 150,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 3,
    "max_position_embeddings": 1024,
    "eos_token_id": 0,
    "bos_token_id": 0,
    "pad_token_id": None,
}
FAMILIES = {
    "granite": (
        transformers.GraniteMoeConfig,
        {
            "num_local_experts": 7,
            "tie_word_embeddings": True,
            "embedding_multiplier": 3.0,
            "attention_multiplier": 0.2,
            "residual_multiplier": 0.7,
            "logits_scaling": 2.0,
        },
    ),
    "olmoe": (transformers.OlmoeConfig, {"num_experts": 7}),
}


def model(family, seed=0, **changes):
    config_class, own = FAMILIES[family]
    config = config_class(**{**SIZES, **own, **changes})
    # Its grouped products refuse odd sizes.
    made = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager").eval()
    generator = torch.Generator().manual_seed(seed)
    for weights in made.parameters():  # the usual start is so small that a wrong formula would hardly show
        noise = torch.randn(weights.shape, generator=generator)
        weights.data = 1 + 0.3 * noise if weights.ndim == 1 else 1.5 * noise / weights.shape[-1] ** 0.5
    return made


def tokenizer():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=TOKENS, special_tokens=MARKERS, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(["the user asks why the sky is blue, and the assistant answers"], trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=MARKERS[0], chat_template=TEMPLATE
    )


def save(made, folder, **options):
    made.save_pretrained(folder, **options)
    tokenizer().save_pretrained(folder)
    return folder


def logits(made, tokens):
    with torch.no_grad():
        return made(torch.as_tensor(tokens)[None]).logits[0].numpy()
