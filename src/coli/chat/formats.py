"""What a family's chat format needs that its tokenizer's files don't say."""

from dataclasses import dataclass

from coli.chat.calls.syntax import CallSyntax, JsonCalls, TaggedCalls


@dataclass(frozen=True)
class ChatFormat:
    prefix: tuple[str, ...] = ()  # markers that begin every text
    stops: tuple[str, ...] = ()
    # Templates drop a role or an effort that they don't know, without a word. Empty allows any.
    roles: tuple[str, ...] = ()
    efforts: tuple[str, ...] = ()
    added_tokens_are_markers: bool = False
    plain_template: str | None = None  # for copies of the model that come without one
    calls: CallSyntax | None = None
    result_role: str = "tool"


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
    {{- "<think>" ~ ("" if is_past else message.reasoning_content) ~ "</think>" ~ message.content | trim -}}
  {% else %}
    {{- message.content -}}
  {% endif %}
{% endfor %}
{{ "<|assistant|><think>" ~ ("" if thinks else "</think>") }}"""

_FORMATS = {
    "glm_moe_dsa": ChatFormat(
        prefix=("[gMASK]", "<sop>"),
        stops=("<|endoftext|>", "<|user|>", "<|observation|>"),
        roles=("system", "user", "assistant", "tool"),
        efforts=("high", "max"),
        added_tokens_are_markers=True,
        plain_template=_GLM_PLAIN,
        calls=TaggedCalls(
            "<tool_call>", "</tool_call>", ("<arg_key>", "</arg_key>"), ("<arg_value>", "</arg_value>")
        ),
    ),
    "granitemoe": ChatFormat(
        calls=JsonCalls("<|tool_call|>", listed=True, other_openers=("<tool_call>",)),
        result_role="tool_response",
    ),
}


def chat_format(model_type: object) -> ChatFormat:
    return _FORMATS.get(str(model_type), ChatFormat())
