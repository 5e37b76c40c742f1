// `node scripts/make-bookings.js FOLDER`: writes a small task to fine-tune on, from requests for a table to
// JSON. The held-out file has names that the training file never has.

import { mkdirSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { fail } from "./lib/shell.js";

const SYSTEM = 'Reply with only JSON, like {"name":"Ann","guests":2,"day":"Monday","time":"18:30"}';
const words = (/** @type {string} */ text) => text.trim().split(/\s+/);
const NAMES = {
  train:
    words(`Aisha Bruno Carmen Dmitri Elena Farid Grace Hiro Ingrid Jamal Keiko Liam Marta Nikhil Olga Pedro
    Quentin Rosa Sven Tariq Uma Victor Wanda Xavier Yusuf Zoe Amara Boris Chloe Diego Esther Felix Greta Hassan
    Irene Jonas Kwame Lucia Mateo Nadia Oscar Priya Rafael Sofia Tomas Ursula Vera Wei Yara Zoltan`),
  test: words(
    "Anton Beatriz Cyrus Dalia Emil Fatima Gustav Helena Ivan Julia Kenji Leila Marco Noor Pablo Ruth",
  ),
};
const DAYS = words("Monday Tuesday Wednesday Thursday Friday Saturday Sunday");
const COUNTS = words("two three four five six seven eight nine ten eleven twelve");
const REQUESTS = [
  "A table for GUESTS on DAY at TIME, please. The name is NAME.",
  "Hi, this is NAME. Could you fit GUESTS of us in at TIME on DAY?",
  "DAY, TIME, GUESTS people, under NAME.",
  "NAME here. We are GUESTS, and we'd like to come on DAY around TIME.",
  "Please book TIME this DAY for a party of GUESTS. Thanks, NAME",
  "Is TIME free on DAY? It's for NAME, GUESTS guests.",
];

let state = 1;
/** @param {number} count */
function below(count) {
  state = (state * 48271) % 0x7fffffff;
  return state % count;
}
const pick = (/** @type {string[]} */ list) => list[below(list.length)] ?? "";

/** @param {string[]} names */
function chat(names) {
  const name = pick(names);
  const day = pick(DAYS);
  const guests = 2 + below(COUNTS.length);
  const hour = 1 + below(10);
  const minutes = pick(["00", "00", "15", "30", "45"]);
  const request = pick(REQUESTS)
    .replace("NAME", name)
    .replace("GUESTS", pick([`${guests}`, `${COUNTS[guests - 2]}`]))
    .replace("DAY", pick([day, day, day.slice(0, 3)]))
    .replace("TIME", `${minutes === "00" ? hour : `${hour}:${minutes}`}${pick([" pm", "pm"])}`);
  const answer = JSON.stringify({ name, guests, day, time: `${hour + 12}:${minutes}` });
  const turns = Object.entries({ system: SYSTEM, user: request, assistant: answer });
  return `${JSON.stringify({ messages: turns.map(([role, content]) => ({ role, content })) })}\n`;
}

const folder = process.argv[2] ?? fail("name a folder to write to");
mkdirSync(folder, { recursive: true });
writeFileSync(join(folder, "bookings.jsonl"), Array.from({ length: 600 }, () => chat(NAMES.train)).join(""));
writeFileSync(join(folder, "held-out.jsonl"), Array.from({ length: 100 }, () => chat(NAMES.test)).join(""));
