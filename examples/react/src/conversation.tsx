import type { Message } from "minnow-llm";
import type { Chat } from "minnow-llm/react";
import { useState } from "react";
import { type Notes, notesOf, readPassages } from "./documents.js";

/** This app sends no images, so no message has its content in parts. */
const textOf = ({ content }: Message) => (typeof content === "string" ? content : "");

export function Conversation({ chat }: { chat: Chat }) {
  const isBusy = chat.status === "submitted" || chat.status === "streaming";
  const last = chat.messages.at(-1);

  async function send(form: FormData) {
    const files = form.getAll("files") as File[];
    const attached = (await Promise.all(files.map(readPassages))).flat();
    void chat.send({
      role: "user",
      content: `${form.get("question")}`,
      metadata: { attached } satisfies Notes,
    });
  }

  return (
    <>
      <div role="log" aria-busy={isBusy}>
        {chat.messages.map((message, index) =>
          message.role === "user" ? (
            // biome-ignore lint/suspicious/noArrayIndexKey: messages never change places.
            <Question key={index} message={message} onEdit={(text) => chat.edit(index, text)} />
          ) : (
            // biome-ignore lint/suspicious/noArrayIndexKey: messages never change places.
            <Answer key={index} message={message} />
          ),
        )}
      </div>
      {chat.error && (
        <p role="alert">
          {chat.error.message}{" "}
          <button type="button" onClick={chat.retry}>
            Try again
          </button>
        </p>
      )}
      <div className="actions">
        {isBusy && (
          <button type="button" onClick={chat.stop}>
            Stop
          </button>
        )}
        {!isBusy && last && (
          <button type="button" onClick={() => chat.regenerate(undefined, { temperature: 0.7 })}>
            Regenerate
          </button>
        )}
        {!isBusy && last?.role === "assistant" && (
          <button type="button" onClick={() => chat.continueReply()}>
            Continue
          </button>
        )}
      </div>
      <form action={send}>
        <input
          name="question"
          aria-label="Question"
          placeholder="Ask a question"
          autoComplete="off"
          required
        />
        <button type="submit">Send</button>
        <input name="files" aria-label="Documents" type="file" accept=".txt,.md,text/*" multiple />
      </form>
    </>
  );
}

function Question({ message, onEdit }: { message: Message; onEdit(text: string): void }) {
  const [isEditing, setEditing] = useState(false);
  const files = new Set(notesOf(message).attached?.map(({ file }) => file));

  function save(form: FormData) {
    setEditing(false);
    onEdit(`${form.get("text")}`);
  }

  return (
    <article className="question">
      {isEditing ? (
        <form action={save}>
          <input name="text" aria-label="Edited question" defaultValue={textOf(message)} required />
          <button type="submit">Save</button>
          <button type="button" onClick={() => setEditing(false)}>
            Cancel
          </button>
        </form>
      ) : (
        <>
          <p>{textOf(message)}</p>
          <button type="button" onClick={() => setEditing(true)}>
            Edit
          </button>
        </>
      )}
      {files.size > 0 && <small>Attached: {[...files].join(", ")}</small>}
    </article>
  );
}

function Answer({ message }: { message: Message }) {
  return (
    <article className="answer">
      <p>{textOf(message)}</p>
      {notesOf(message).sources?.map(({ file, text }, index) => (
        // biome-ignore lint/suspicious/noArrayIndexKey: two passages may be equal.
        <details key={index}>
          <summary>Source: {file}</summary>
          {text}
        </details>
      ))}
    </article>
  );
}
