"""Tiny Qwen hybrids in the layouts that people publish. compressed-tensors quantises and restores them."""

import json
import re
from pathlib import Path
from tempfile import TemporaryDirectory

import safetensors.torch
import tiny
import torch
import transformers
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import dequantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

# Whole groups of 32 columns, but blocks of 128 and partial ones.
SIZES = {"hidden_size": 160, "num_attention_heads": 4, "linear_value_head_dim": 16, "num_hidden_layers": 2}
SIZES |= {"num_experts": 4, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
TEXT, VISION = "model.language_model.", "model.visual.blocks.0.attn.qkv.weight"
EXPERTS, SHARED = r".*\.experts\.", r".*shared_expert\."
PROJECTIONS = r".*\.(in_proj_qkvz?|in_proj_z|out_proj|[qkvo]_proj)\."
INDEX = "model.safetensors.index.json"
_NORMS = "norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"
_FORMATS = {"NVFP4": "nvfp4-pack-quantized", "MXFP4": "mxfp4-pack-quantized", "MXFP8": "mxfp8-quantized"}


def weights(family):
    """The config, and the tensors with an MTP head and with the experts one by one."""
    made = tiny.model(family, **SIZES)
    with TemporaryDirectory() as folder:
        made.bfloat16().save_pretrained(folder)
        saved = safetensors.torch.load(Path(folder, "model.safetensors").read_bytes())
    tensors = {name.replace(TEXT, "model."): tensor for name, tensor in saved.items()}
    if family == "qwen4_exp":  # whose head has other tensors
        return made.config.to_dict(), tensors
    own = {n.replace("model.layers.1.", "mtp.layers.0."): t for n, t in tensors.items() if ".layers.1." in n}
    own |= {f"mtp.{norm}.weight": tensors["model.norm.weight"].roll(n) for n, norm in enumerate(_NORMS)}
    own["mtp.fc.weight"] = tensors["lm_head.weight"][:160].repeat(1, 2)
    tensors |= {name: tensor.flip(0) for name, tensor in own.items()}
    return made.config.to_dict(), tensors


def multimodal(config, tensors, prefix=TEXT):
    config = {"model_type": config["model_type"].removesuffix("_text"), "text_config": config}
    return config, {re.sub(r"^model\.", prefix, name): tensor for name, tensor in tensors.items()}


def stacked(tensors, pattern=""):
    """Scales too, but for those of whole matrices: there the gate's stands for the up's."""
    kept, stacks = {}, {}
    for name, tensor in tensors.items():
        found = re.fullmatch(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight(.*)", name)
        if found and re.match(pattern, name):
            stack = f"{found[1]}.{'down' if found[3] == 'down' else 'gate_up'}_proj{found[4]}"
            stacks.setdefault(stack, {}).setdefault(int(found[2]), {})[found[3]] = tensor
        else:
            kept[name] = tensor
    for stack, experts in stacks.items():
        each = [[matrix for _, matrix in sorted(experts[n].items())] for n in sorted(experts)]
        kept[stack] = torch.stack([pair[0] if pair[0].numel() == 1 else torch.cat(pair) for pair in each])
    return kept


def compressed(weight, preset):
    """What compressed-tensors stores for a matrix, and what it takes that to mean."""
    scheme, weight = preset_name_to_scheme(preset, ["Linear"]), weight.float()
    arguments, (rows, columns), state = scheme.weights, weight.shape, {}
    height, width = arguments.block_structure or (1, arguments.group_size or columns)
    height = rows if arguments.strategy == "tensor" else height
    most = torch.nn.functional.max_pool2d(weight.abs()[None], (height, width), ceil_mode=True)[0]
    most = most.reshape(1) if arguments.strategy == "tensor" else most
    if preset == "NVFP4":  # alike for an expert's gate and up, as vLLM wants them
        state["weight_global_scale"] = generate_gparam(-(bound := torch.tensor([columns**-0.5 * 9])), bound)
    scales, _ = calculate_qparams(-most, most, arguments, state.get("weight_global_scale"))
    state |= {"weight": weight, "weight_scale": scales.bfloat16().float()}
    compressor = BaseCompressor.get_value_from_registry(_FORMATS.get(preset, "float-quantized"))
    stored = compressor.compress(state, scheme)
    if preset != "NVFP4":
        return stored, compressor.decompress(stored, scheme)["weight"].float()
    # Its `decompress` would round to 16 bits.
    codes = unpack_fp4_from_uint8(stored["weight_packed"], rows, columns, torch.float32)
    scales, factor = stored["weight_scale"].float(), stored["weight_global_scale"]
    return stored, dequantize(codes, scales, args=arguments, global_scale=factor)


def as_compressed_tensors(stored):
    scales = stored["weight_scale"]
    inputs = {"input_global_scale": torch.ones(1)} if "weight_global_scale" in stored else {}
    return stored | inputs | {"weight_scale": scales.bfloat16() if scales.dtype == torch.float32 else scales}


def as_qwen(stored):
    return {"weight": stored["weight"], "weight_scale_inv": stored["weight_scale"].bfloat16()}


def as_modelopt(stored):
    scales, inputs = stored["weight_scale"], {"input_scale": torch.tensor(1.0)}
    if "weight_packed" in stored:
        factor = 1 / stored["weight_global_scale"][0]
        return inputs | {"weight": stored["weight_packed"], "weight_scale": scales, "weight_scale_2": factor}
    if len(scales) in (1, len(stored["weight"])) and scales.numel() == len(scales):
        return stored | inputs | {"weight_scale": scales.squeeze()}
    return stored | {"weight_scale": scales[:, None, :, None]}


def quantised(tensors, spelling, presets):
    """The stored tensors and their values. `presets` go by patterns of names, of which the first counts."""
    stored, values = {}, dict(tensors)
    for name, tensor in tensors.items():
        if preset := next((preset for pattern, preset in presets.items() if re.match(pattern, name)), None):
            own, values[name] = compressed(tensor, preset)
            stored |= {name.removesuffix("weight") + key: part for key, part in spelling(own).items()}
        else:
            stored[name] = tensor
    return stored, values


def write(folder, config, tensors, files=None, indexed=None):
    """`files` go by patterns of names. The index has all files, unless `indexed` lists them."""
    files, shards = files or {"": "model.safetensors"}, {}
    for name, tensor in tensors.items():
        file = next(file for pattern, file in files.items() if re.match(pattern, name))
        shards.setdefault(file, {})[name] = tensor.contiguous().clone()
    folder.mkdir(parents=True)
    for file, shard in shards.items():
        safetensors.torch.save_file(shard, folder / file)
    if listed := [file for file in shards if (len(shards) > 1 if indexed is None else file in indexed)]:
        index = {name: file for file in listed for name in shards[file]}
        (folder / INDEX).write_text(json.dumps({"weight_map": index}))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def reference_logits(folder, tokens):
    made, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"]
    return tiny.logits(made, tokens)
