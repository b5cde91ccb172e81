// A model's Markdown. Its HTML stays text, and its images become links, so that nothing is fetched unasked.

import { copyButton, make } from "./dom.js";

const asText = (text) => make("span", { textContent: text }).innerHTML;
const markdown = new marked.Marked({
  breaks: true,
  tokenizer: { html() {}, tag() {} },
  renderer: {
    image(token) {
      return this.link({ ...token, tokens: [{ type: "text", text: token.text || token.href }] });
    },
    html: ({ text }) => asText(text),
  },
});
const SAFE = {
  ALLOWED_TAGS: "a blockquote br code del em h1 h2 h3 h4 h5 h6 hr input li ol p pre strong table tbody td th thead tr ul".split(" "),
  ALLOWED_ATTR: ["align", "checked", "class", "disabled", "href", "start", "title", "type"],
  ALLOWED_URI_REGEXP: /^(https?:|mailto:)/i,
  ADD_URI_SAFE_ATTR: ["align", "start", "type"],
  RETURN_DOM_FRAGMENT: true,
};

/** Only the blocks that have changed are replaced, so a selection survives while the answer grows. */
export function showMarkdown(target, text) {
  const blocks = markdown.lexer(text).filter((block) => block.type !== "space");
  blocks.forEach((block, index) => {
    const shown = target.children[index];
    if (shown?.source === block.raw) return;
    const element = make("div", { source: block.raw }, DOMPurify.sanitize(markdown.parser([block]), SAFE));
    for (const link of element.querySelectorAll("a")) Object.assign(link, { target: "_blank", rel: "noopener" });
    for (const code of element.querySelectorAll("pre > code")) decorate(code);
    if (shown) shown.replaceWith(element);
    else target.append(element);
  });
  while (target.children.length > blocks.length) target.lastChild.remove();
}

function decorate(code) {
  if (hljs.getLanguage(code.className.replace("language-", ""))) hljs.highlightElement(code);
  code.after(copyButton(() => code.textContent));
}
