"""Small GGUFs of Granite's architecture with random blocks, written by the `gguf` package."""

from itertools import cycle

import gguf
import numpy as np
from tokenizers.pre_tokenizers import ByteLevel

from coli.compute.quant.ggml import BY_NAME
from coli.compute.quant.ggml_random import random_blocks

END = "<|end|>"
TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}<|end|>{% endfor %}"
MIXED = ("Q4_K", "Q8_0", "Q6_K", "Q4_K", "F32")  # five, so that no two layers are alike


def shapes(layers=2, experts=8, hidden=256, width=256, vocabulary=300, fused=False):
    found = {"token_embd": (vocabulary, hidden), "output_norm": (hidden,), "output": (vocabulary, hidden)}
    layer = {"attn_norm": (hidden,), "ffn_norm": (hidden,), "ffn_gate_inp": (experts, hidden)}
    layer |= {"attn_q": (hidden, hidden), "attn_k": (hidden // 2, hidden), "attn_v": (hidden // 2, hidden)}
    layer |= {"attn_output": (hidden, hidden), "ffn_down_exps": (experts, hidden, width)}
    if fused:
        layer["ffn_gate_up_exps"] = (experts, 2 * width, hidden)
    else:
        layer |= dict.fromkeys(("ffn_gate_exps", "ffn_up_exps"), (experts, width, hidden))
    found |= {f"blk.{n}.{name}": shape for n in range(layers) for name, shape in layer.items()}
    return {f"{name}.weight": shape for name, shape in found.items()}


def _add_metadata(writer, tensors, top_k):
    experts, hidden, width = tensors["blk.0.ffn_down_exps.weight"]
    writer.add_block_count(sum("ffn_down" in name for name in tensors))
    writer.add_context_length(4096)
    writer.add_embedding_length(hidden)
    writer.add_feed_forward_length(width)
    writer.add_head_count(4)
    writer.add_head_count_kv(2)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_expert_count(experts)
    writer.add_expert_used_count(top_k)
    writer.add_logit_scale(1.0)
    tokens = [END, *sorted(ByteLevel.alphabet()), "ab"]
    tokens += [f"w{n}" for n in range(len(tokens), tensors["output.weight"][0])]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("refact")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL] + [gguf.TokenType.NORMAL] * (len(tokens) - 1))
    writer.add_token_merges(["a b"])
    writer.add_eos_token_id(0)
    writer.add_chat_template(TEMPLATE)
    writer.add_float32("general.sampling.penalty_repeat", 1.25)


def write(path, types=MIXED, seed=0, in_a_part=0, top_k=2, hollow=False, change=None, **sizes):
    """Its first file. The matrices take the `types` in turn, and `change` gets the writer last.

    With `in_a_part` tensors to a part, the first has only metadata. A `hollow` file is mostly a hole.
    """
    tensors, random, kinds = shapes(**sizes), np.random.default_rng(seed), cycle(types)
    writer = gguf.GGUFWriter(path, "granitemoe", split_max_tensors=in_a_part, small_first_shard=in_a_part > 0)
    _add_metadata(writer, tensors, top_k)
    for name, shape in tensors.items():
        if len(shape) == 1:
            writer.add_tensor(name, random.uniform(0.5, 1.5, shape).astype(np.float32))
            continue
        kind = BY_NAME["F32" if "gate_inp" in name else next(kinds)]
        rows, stored = int(np.prod(shape[:-1])), (*shape[:-1], kind.row_bytes(shape[-1]))
        if hollow:
            blocks = np.broadcast_to(np.uint8(0), stored)
        else:
            blocks = random_blocks(kind, rows, shape[-1], shape[-1] ** -0.5, random).reshape(stored)
        writer.add_tensor(name, blocks, raw_dtype=gguf.GGMLQuantizationType(kind.id))
    if change:
        change(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    if hollow:
        writer.write_ti_data_to_file()
        (file,), (infos,) = writer.fout, writer.tensors
        file.truncate(file.tell() + sum(info.nbytes + 32 for info in infos.values()) + 32)
    else:
        writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]
