import { useChat, useModel } from "minnow-llm/react";
import { useEffect, useState } from "react";
import { ChatList } from "./chat-list.js";
import { Conversation } from "./conversation.js";
import { findSources, type Notes, notesOf } from "./documents.js";
import { CHAT_MODEL, EMBEDDING_MODEL, SAMPLING, SYSTEM } from "./settings.js";

const newName = () => `Chat of ${new Date().toLocaleString()}`;

export function App() {
  // The chat's name is in the address, so a reload or a second tab shows the same chat.
  const [name, setName] = useState(() => new URLSearchParams(location.search).get("chat") || newName());
  useEffect(() => history.replaceState(null, "", `?${new URLSearchParams({ chat: name })}`), [name]);

  const writer = useModel(CHAT_MODEL, { shared: true });
  const embedder = useModel(EMBEDDING_MODEL, { shared: true });
  const waitingFor = [writer, embedder].find(({ status }) => status !== "ready");

  // A question that is sent early waits for both models.
  const chat = useChat(waitingFor ? undefined : writer.model, {
    ...SAMPLING,
    system: SYSTEM,
    persist: name,
    async prepareTurn({ question, messages, signal }) {
      const passages = messages.flatMap((message) => notesOf(message).attached ?? []);
      if (!embedder.model || passages.length === 0) return undefined;
      const sources = await findSources(embedder.model, passages, question, signal);
      return { context: sources.map(({ text }) => text), reply: { metadata: { sources } satisfies Notes } };
    },
  });

  return (
    <>
      <ChatList
        current={name}
        onDelete={async () => (waitingFor ? chat.stop() : chat.setMessages([]))}
        onOpen={(other) => setName(other ?? newName())}
      />
      <main>
        <h1>{name}</h1>
        {waitingFor?.error ? (
          <p role="alert">
            {waitingFor.error.message}{" "}
            <button type="button" onClick={waitingFor.reload}>
              Load again
            </button>
          </p>
        ) : (
          waitingFor && (
            <progress
              aria-label="Loading the models"
              value={waitingFor.progress?.loaded}
              max={waitingFor.progress?.total}
            />
          )
        )}
        <Conversation key={name} chat={chat} />
      </main>
    </>
  );
}
