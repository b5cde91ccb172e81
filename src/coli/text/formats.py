"""What a family's chat format needs that its tokenizer's files don't say."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace

from coli.text.messages import Message
from coli.text.reasoning import InklingParser, KimiParser, ReasoningFormat
from coli.text.renderers import deepseek_v4, kimi_k3
from coli.text.renderers.renderer import Renderer
from coli.text.tool_calls.syntax import CallSyntax, Element, ElementCalls, JsonCalls, TaggedCalls

_ROLES = ("system", "user", "assistant", "tool")
_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")


@dataclass(frozen=True)
class ChatFormat:
    signature: tuple[str, ...] = ()  # a vocabulary with all these special tokens has this format
    prefix: tuple[str, ...] = ()  # special tokens that begin every text
    stops: tuple[str, ...] = ()
    # Templates drop a role or an effort that they don't know, without a word. Empty allows any.
    roles: tuple[str, ...] = ()
    efforts: tuple[str, ...] = ()
    effort_when_off: str | None = None  # for a template that has no other switch for thinking
    added_tokens_are_special: bool = False
    # The template writes each special token in full, so any other that turns up in a prompt is text.
    special_tokens_are_literal: bool = False
    token_aliases: Mapping[str, str] = field(default_factory=dict)  # the vocabulary's names for a template's
    plain_template: str | None = None  # for copies of the model that come without one
    for_template: Callable[[Message], Message] = dict
    renderer: type[Renderer] | None = None  # instead of a template
    markup: ReasoningFormat = field(default_factory=ReasoningFormat)
    calls: CallSyntax | None = None
    result_role: str = "tool"
    needs_order: bool = False  # the template takes a system message only at the start, and needs a user's


_GLM_PLAIN = """\
{% if tools or messages | selectattr("tool_calls") | list or "tool" in messages | map(attribute="role") %}
  {{ raise_exception("tools need GLM's own template, and this copy of the model has none. "
     ~ "Put chat_template.jinja from the model's repository into its folder.") }}
{% endif %}
{% set thinks = enable_thinking | default(true) %}
{{ "[gMASK]<sop>" -}}
{% if thinks %}
  {{- "<|system|>Reasoning Effort: " ~ reasoning_effort | default("max") | capitalize -}}
{% endif %}
{% for message in messages %}
  {{- "<|" ~ message.role ~ "|>" -}}
  {% if message.role == "assistant" %}
    {% set is_past = "user" in messages[loop.index:] | map(attribute="role") %}
    {% set cleared = is_past and clear_thinking | default(true) %}
    {{- "<think>" ~ ("" if cleared else message.reasoning_content) ~ "</think>" ~ message.content | trim -}}
  {% else %}
    {{- message.content -}}
  {% endif %}
{% endfor %}
{{ "<|assistant|><think>" ~ ("" if thinks else "</think>") }}"""

_GLM = ChatFormat(
    prefix=("[gMASK]", "<sop>"),
    stops=("<|endoftext|>", "<|user|>", "<|observation|>"),
    roles=_ROLES,
    efforts=("high", "max"),
    added_tokens_are_special=True,
    plain_template=_GLM_PLAIN,
    calls=TaggedCalls(
        "<tool_call>", "</tool_call>", ("<arg_key>", "</arg_key>"), ("<arg_value>", "</arg_value>")
    ),
)
_GRANITE = ChatFormat(
    calls=JsonCalls("<|tool_call|>", "", listed=True, other_openers=("<tool_call>",)),
    result_role="tool_response",
)


def named_efforts(template: str) -> tuple[str, ...]:
    """From the least to the greatest."""
    return tuple(effort for effort in _EFFORTS if re.search(f"['\"]{effort}['\"]", template))


def _glm(template: str) -> ChatFormat:
    """Its releases share a config and a vocabulary. 5.3 has one more effort, and no switch for thinking."""
    efforts = named_efforts(template)
    least = efforts[0] if efforts and "enable_thinking" not in template else None
    return replace(_GLM, efforts=efforts, effort_when_off=least)


def _for_inkling(message: Message) -> Message:
    """Its template knows only wrapped calls, and would put an empty block of text before them."""
    if not (calls := message.get("tool_calls")):
        return message
    wrapped = [call if "function" in call else {**call, "function": call} for call in calls]
    return {**message, "content": message["content"] or None, "tool_calls": wrapped}


_DEEPSEEK_V4 = ChatFormat(
    signature=deepseek_v4.SPECIAL_TOKENS,
    prefix=(deepseek_v4.BEGIN,),
    stops=(deepseek_v4.END,),
    roles=_ROLES,
    added_tokens_are_special=True,
    renderer=deepseek_v4.DeepSeekV4,
    calls=deepseek_v4.CALLS,
)
_KIMI_K3 = ChatFormat(
    signature=(*KimiParser.SPECIAL_TOKENS, kimi_k3.END),
    stops=(kimi_k3.END,),
    roles=_ROLES,
    renderer=kimi_k3.KimiK3,
    markup=ReasoningFormat(
        KimiParser,
        think_start="",
        think_end="<|close|>",
        think_suffix="think<|sep|><|open|>response<|sep|>",
        text_end="<|close|>response<|sep|>",
        ending="<|close|>",
    ),
    calls=kimi_k3.CALLS,
)
_INKLING = ChatFormat(
    signature=InklingParser.SPECIAL_TOKENS,
    stops=("<|content_model_end_sampling|>",),
    roles=_ROLES,
    efforts=("minimal", "low", "medium", "high", "max"),
    effort_when_off="none",
    added_tokens_are_special=True,
    special_tokens_are_literal=True,
    token_aliases={"<|content_xml|>": "<|unused_200024|>"},
    for_template=_for_inkling,
    markup=ReasoningFormat(
        InklingParser,
        think_start="<|content_thinking|>",
        think_end="<|end_message|>",
        think_suffix="<|message_model|>",
        text_start="<|content_text|>",
        text_end="<|end_message|>",
        next_block="<|message_model|>",
    ),
    calls=JsonCalls(
        "<|content_invoke_tool_json|>",
        "<|end_message|>",
        arguments="args",
        separators=(",", ":"),
        addressed=True,
    ),
)
_QWEN3 = ChatFormat(
    signature=("<|im_start|>", "<|im_end|>", "<tool_call>", "</tool_call>"),
    stops=("<|im_end|>", "<|endoftext|>"),
    roles=_ROLES,
    added_tokens_are_special=True,
    special_tokens_are_literal=True,
    markup=ReasoningFormat(think_pad="\n", think_suffix="\n\n", early_call="<tool_call>"),
    calls=JsonCalls("<tool_call>", "</tool_call>", gap="\n"),
)
_QWEN_XML_CALLS = ElementCalls(
    "<tool_call>",
    "</tool_call>",
    Element("<function=", "", ">", "</function>"),
    Element("<parameter=", "", ">", "</parameter>"),
    listed=False,
    lead="\n\n",
    gap="\n",
    pad="\n",
    other_openers=("<function=",),
)


def _qwen3(template: str) -> ChatFormat:
    """Its variants and successors share their special tokens, and only their templates differ."""
    writes_xml = "<function=" in template
    efforts = named_efforts(template) if "reasoning_effort" in template else ()
    always_thinks = "Disabling thinking is not supported" in template
    return replace(
        _QWEN3,
        markup=_QWEN3.markup if "<think>" in template else ReasoningFormat(think_start="", think_end=""),
        calls=_QWEN_XML_CALLS if writes_xml else _QWEN3.calls,
        efforts=efforts,
        effort_when_off=next(iter(efforts), "low") if always_thinks else None,
        needs_order=writes_xml and "last_query_index" in template,
    )


def chat_format(model_type: object, special: Collection[str] = (), template: str | None = None) -> ChatFormat:
    """The special tokens decide if they can, since a format goes with them and not with the weights."""
    for known in (_DEEPSEEK_V4, _KIMI_K3, _INKLING, _QWEN3):
        if all(name in special for name in known.signature):
            return _qwen3(template) if known is _QWEN3 and template else known
    if model_type == "glm_moe_dsa":
        return _glm(template) if template else _GLM
    return _GRANITE if model_type == "granitemoe" else ChatFormat()
