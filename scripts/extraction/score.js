// `node scripts/extraction/score.js MODEL [development|test]`: counts the fields that a model extracts exactly,
// ignoring case, with the schema shown to it and without. It needs `npm run build`.

import { load } from "minnow-llm";
import { TASKS } from "./tasks.js";

const [path, half = "test"] = process.argv.slice(2);
if (!path || (half !== "development" && half !== "test"))
  throw new Error("name a model, and then development or test");

const model = await load(path, { threads: 1, maxConcurrent: 8, contextLength: 512 });
const examples = TASKS[half].flatMap(({ schema, examples }) =>
  examples.map(([text, ...expected]) => ({ schema, text, expected })),
);
for (const showSchema of [false, true]) {
  const marks = await Promise.all(
    examples.map(async ({ schema, text, expected }) => {
      const options = { schema, showSchema, temperature: 0, maxTokens: 60 };
      const { json } = await model.generate(`Extract the details from this text.\n\n${text}`, options);
      const found = Object.values(json ?? {});
      return expected.map((value, index) => `${value}`.toLowerCase() === `${found[index]}`.toLowerCase());
    }),
  );
  const fields = marks.flat();
  const whole = marks.filter((ofText) => ofText.every(Boolean));
  console.log(
    `showSchema ${showSchema}: ${fields.filter(Boolean).length} of ${fields.length} fields, and ${whole.length} of ${marks.length} whole texts`,
  );
}
await model.dispose();
