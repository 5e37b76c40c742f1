import { sessions } from "minnow-llm";
import { useSessions } from "minnow-llm/react";

interface Props {
  current: string;
  /** Ends the current chat's turns, so that none saves it again afterwards. */
  onDelete(): Promise<void>;
  /** With no name, opens a new chat. */
  onOpen(name?: string): void;
}

const report = (error: Error) => alert(error.message);

export function ChatList({ current, onDelete, onOpen }: Props) {
  const { list } = useSessions();

  async function rename() {
    const name = prompt("Name this chat", current);
    if (!name) return;
    await sessions.rename(current, name);
    onOpen(name);
  }

  async function remove() {
    if (!confirm(`Delete "${current}"?`)) return;
    await onDelete();
    onOpen();
    await sessions.remove(current);
  }

  return (
    <nav aria-label="Chats">
      <div className="actions">
        <button type="button" onClick={() => onOpen()}>
          New chat
        </button>
        <button type="button" onClick={() => rename().catch(report)}>
          Rename
        </button>
        <button type="button" onClick={() => remove().catch(report)}>
          Delete
        </button>
      </div>
      <ul>
        {list.map(({ name }) => (
          <li key={name}>
            <button type="button" aria-current={name === current} onClick={() => onOpen(name)}>
              {name}
            </button>
          </li>
        ))}
      </ul>
    </nav>
  );
}
