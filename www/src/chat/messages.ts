// How each kind of message looks: a question with its editor, an answer with its sources, and a tool's result.

import type { Message, ToolCall } from "minnow-llm";
import type { Sources } from "../documents/library.js";
import { codeBlock, markdownView } from "../markdown.js";
import { button, copyButton, create, icon, iconButton, onSubmit, styled, submitOnEnter } from "../page.js";
import { notesOf } from "./conversation.js";
import { picturesOf, textOf, thumbnail } from "./pictures.js";

export interface Actions {
  /** Replaces the question at `index`, and everything after it. Resolves to whether it did. */
  edit(index: number, content: string): Promise<boolean>;
  regenerate(): void;
  continue(): void;
}

export interface MessageView {
  node: HTMLElement;
  /** `question` is the last one before the message. */
  update(message: Message, question: Message | undefined): void;
}

function action(name: string, label: string, onclick: () => void): HTMLButtonElement {
  const created = button(label, "quiet if-last needs-model", onclick);
  created.prepend(icon(name));
  return created;
}

/** For a turn that was stopped before its answer began. It shows only below the last message. */
function answerBar(actions: Actions): HTMLElement {
  return styled("div", "row actions if-last", action("regenerate", "Answer", actions.regenerate));
}

export function questionView(index: number, actions: Actions): MessageView {
  const pictures = styled("div", "pictures");
  const bubble = styled("p", "user");
  const edit = iconButton("edit", "Edit", () => openEditor(bubble.textContent));
  edit.classList.add("needs-model");
  const row = styled("div", "question", bubble, edit);
  const node = create("div", pictures, row, answerBar(actions));
  const closeEditor = () => row.replaceChildren(bubble, edit);

  function openEditor(value: string): void {
    const field = Object.assign(create("textarea"), { value, required: true, ariaLabel: "Your question" });
    const cancel = button("Cancel", "small", () => {
      closeEditor();
      edit.focus();
    });
    const note = styled("p", "note", "This replaces everything after it.");
    const save = styled("button", "small primary needs-model", "Save and ask");
    const form = styled("form", "row editor", field, note, cancel, save);
    submitOnEnter(field);
    form.onkeydown = ({ key }) => void (key === "Escape" && cancel.click());
    onSubmit(form, async () => {
      const content = field.value.trim();
      if (content === "") return;
      closeEditor();
      if (!(await actions.edit(index, content))) openEditor(content);
    });
    row.replaceChildren(form);
    field.focus();
  }

  return {
    node,
    update(message) {
      pictures.replaceChildren(...picturesOf(message).map(thumbnail));
      bubble.replaceChildren(textOf(message));
    },
  };
}

function sourcesView({ passages, isMatch }: Sources): HTMLElement {
  const title = isMatch
    ? "Sources"
    : "No passage matched the question, so the model read the start of your files";
  const items = passages.map(({ file, firstLine, lastLine, text }) => {
    const lines = firstLine === lastLine ? `line ${firstLine}` : `lines ${firstLine}–${lastLine}`;
    return create(
      "details",
      create("summary", file, " ", create("small", lines)),
      create("blockquote", text),
    );
  });
  return styled("div", "sources row", styled("p", "note", title), ...items);
}

/** An answer that is still growing, or was cut short, is shown as it is. */
function indented(json: string): string {
  try {
    return JSON.stringify(JSON.parse(json), null, 2);
  } catch {
    return json;
  }
}

export function answerView(actions: Actions): MessageView {
  const thoughts = new Text();
  const reasoning = styled("details", "reasoning", create("summary", "Reasoning"), thoughts);
  const body = styled("div", "assistant");
  const markdown = markdownView(body);
  const sources = create("div");
  const completion = styled("p", "note", "This model cannot chat, so it continued your text.");
  const resume = action("continue", "Continue", actions.continue);
  let text = "";
  const copy = copyButton(() => text);
  let shownSources: string | undefined;
  const bar = styled(
    "div",
    "row actions",
    copy,
    action("regenerate", "Regenerate", actions.regenerate),
    resume,
  );
  return {
    node: create("div", reasoning, body, completion, sources, bar),
    update(message, question) {
      const asked = notesOf(question);
      const { isUnfinished, isCompletion } = notesOf(message);
      text = asked.mode === "json" ? indented(textOf(message)) : textOf(message);
      if (asked.mode === "json") body.replaceChildren(...(text ? [codeBlock(text, "json")] : []));
      else markdown(text);
      thoughts.data = message.reasoning ?? "";
      reasoning.hidden = !message.reasoning;
      // A code block has a button of its own.
      copy.hidden = asked.mode === "json";
      completion.hidden = !isCompletion;
      // A schema constrains an answer from its first character, so JSON cannot be picked up halfway.
      resume.hidden = !isUnfinished || isCompletion === true || asked.mode === "json";
      bar.classList.toggle("if-last", text === "");
      const key = JSON.stringify(asked.sources);
      if (key !== shownSources) sources.replaceChildren(asked.sources ? sourcesView(asked.sources) : "");
      shownSources = key;
    },
  };
}

export function resultView(
  actions: Actions,
  findCall: (id: string | undefined) => ToolCall | undefined,
): MessageView {
  const text = create("span");
  return {
    node: create("div", styled("p", "call card code", icon("tool"), text), answerBar(actions)),
    update(message) {
      const call = findCall(message.toolCallId);
      // The spaces let a narrow screen wrap it between values.
      const values = JSON.stringify(call?.arguments ?? {}, null, 1).replace(/\n */g, " ");
      text.replaceChildren(`${call?.name}(${values}) → `, create("strong", textOf(message)));
    },
  };
}
