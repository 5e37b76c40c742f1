// Starts the views, shows the one that the address names, and passes dropped files to the right one.

import { setUpBenchmark } from "./benchmark-view.js";
import { isPicture } from "./chat/pictures.js";
import { isRecording, SpeechControls } from "./chat/speech.js";
import { ChatView } from "./chat/view.js";
import { Library } from "./documents/library.js";
import { DocumentsView } from "./documents/view.js";
import { CurrentModel } from "./models/current.js";
import { DEFAULT_SPEECH_MODEL, SpeechModel } from "./models/speech.js";
import { ModelsView } from "./models/view.js";
import { workOffline } from "./offline.js";
import { element } from "./page.js";
import { setUpSettings } from "./settings.js";

const current = new CurrentModel();
const library = new Library();
const chat = new ChatView(current, library);
const documents = new DocumentsView(library);
const speechModel = new SpeechModel();
const models = new ModelsView(current, speechModel, () => location.assign(chat.hash));
const speech = new SpeechControls(speechModel, () => {
  location.hash = "models";
  void models.offer(DEFAULT_SPEECH_MODEL);
});
const drawer = element("history", HTMLElement);
const links = [...document.querySelectorAll<HTMLAnchorElement>("nav a")];
/** The conversation that each of the two views showed last, which its link returns to. */
const lastShown = { chat: "#chat", documents: "#documents" };

const closeDrawer = () => drawer.togglePopover(false);

/** An address is `#VIEW`, or `#VIEW/ID` for a conversation. */
function showView(): void {
  const [name, id] = location.hash.slice(1).split("/");
  const view = links.find(({ dataset }) => dataset.view === name)?.dataset.view ?? "chat";
  const isConversation = view === "chat" || view === "documents";
  for (const section of document.querySelectorAll("section"))
    section.hidden = section.id !== `${isConversation ? "chat" : view}-view`;
  for (const link of links) link.ariaCurrent = link.dataset.view === view ? "page" : null;
  closeDrawer();
  chat.list.markCurrent();
  lastShown[chat.kind] = chat.hash;
  if (isConversation) void chat.show(view, id && /^\w+$/.test(id) ? id : undefined);
  // A microphone must not stay open where its button cannot be seen.
  else speech.closeMicrophone();
  if (view === "models") void models.showStored();
}

function acceptDrop(files: File[]): void {
  if (location.hash === "#models" || files.some(({ name }) => /\.gguf$|^ggml-.*\.bin$/i.test(name))) {
    location.hash = "models";
    void models.offer(files);
  } else if (files.every(isRecording)) {
    location.hash = chat.hash;
    speech.transcribe(files);
  } else if (chat.kind === "chat" && files.every(isPicture)) {
    location.hash = chat.hash;
    chat.attach(files);
  } else {
    location.hash = chat.kind === "documents" ? chat.hash : lastShown.documents;
    void documents.add(files);
  }
}

for (const type of ["dragover", "dragleave", "drop"] as const) {
  addEventListener(type, (event) => {
    if (!event.dataTransfer?.types.includes("Files")) return;
    event.preventDefault();
    document.body.classList.toggle("dropping", type === "dragover");
    if (type === "drop" && event.dataTransfer.files.length > 0) acceptDrop([...event.dataTransfer.files]);
  });
}
for (const link of links) {
  link.onclick = () => {
    const { view } = link.dataset;
    if (view === "chat" || view === "documents") link.hash = view === chat.kind ? chat.hash : lastShown[view];
  };
}
element("new-chat", HTMLButtonElement).onclick = () => {
  history.pushState(null, "", `#${location.hash.startsWith("#documents") ? "documents" : "chat"}`);
  showView();
  chat.focus();
};
// A link to the conversation that is already shown does not change the address.
drawer.onclick = ({ target }) => void ((target as Element).closest("a") && closeDrawer());
// On a wide screen the list is part of the sidebar.
matchMedia("(width >= 50rem)").onchange = closeDrawer;
addEventListener("hashchange", showView);

setUpSettings(() => current.choice && models.openIfStored(current.choice));
setUpBenchmark(current);
showView();
workOffline(() => current.choice === undefined);
await models.start();
