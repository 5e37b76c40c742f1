// A tiny vision model with SmolVLM's keys and tensor names: a text model, and its projector.

import { f32, tinyGguf, writeGguf } from "./gguf.js";
import { weights } from "./tiny.js";

const CONTROL = 3;
const WIDTH = 32;

export const TEXT_MODEL = tinyGguf({
  extraTokens: ["<image>", "<fake_token_around_image>", "<global-img>"].map((text) => [text, CONTROL]),
  metadata: {
    "tokenizer.chat_template":
      "{% for m in messages %}<s>{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}" +
      "{% if part.type == 'image' %}<image>{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}{% endfor %}",
  },
});

/** Each `seed` gives another projector. `outputs` is the width of the model that it is for. */
export function tinyProjector({ seed = "", outputs = 32, type = "idefics3" } = {}) {
  const linears = ["attn_q", "attn_k", "attn_v", "attn_out", "ffn_up", "ffn_down"];
  const shapes = [
    ["v.patch_embd", [4, 4, 3, WIDTH]],
    ...["v.blk.0.ln1", "v.blk.0.ln2", "v.post_ln"].map((name) => [name, [WIDTH]]),
    ...linears.map((name) => [`v.blk.0.${name}`, [WIDTH, WIDTH]]),
  ].flatMap(([name, shape]) => [
    [`${name}.weight`, shape],
    [`${name}.bias`, [WIDTH]],
  ]);
  shapes.push(["v.position_embd.weight", [WIDTH, 16]], ["mm.model.fc.weight", [4 * WIDTH, outputs]]);
  const tensor = ([name, shape]) => {
    const count = shape.reduce((product, side) => product * side);
    return [name, { shape, values: weights(seed + name, count, Number(/ln\d?\.weight/.test(name)), 0.2) }];
  };
  const vision = {
    image_size: 16,
    patch_size: 4,
    embedding_length: WIDTH,
    feed_forward_length: WIDTH,
    projection_dim: outputs,
    block_count: 1,
    "attention.head_count": 2,
    "attention.layer_norm_epsilon": f32(1e-6),
    image_mean: [0.5, 0.5, 0.5].map(f32),
    image_std: [0.5, 0.5, 0.5].map(f32),
    "projector.scale_factor": 2,
    preproc_image_size: 16,
  };
  const metadata = {
    "general.architecture": "clip",
    "clip.has_vision_encoder": true,
    "clip.projector_type": type,
    "clip.use_gelu": true,
    ...Object.fromEntries(Object.entries(vision).map(([key, value]) => [`clip.vision.${key}`, value])),
  };
  return writeGguf(metadata, new Map(shapes.map(tensor)));
}

/** Self-contained, so that a page can run it too. The log-probabilities of the first token after a flat picture. */
export async function look(model, shade = 200) {
  const image = { data: new Uint8ClampedArray(4 * 16 * 16).fill(shade), width: 16, height: 16 };
  const content = [
    { type: "image", image },
    { type: "text", text: "Hi" },
  ];
  const options = { temperature: 0, maxTokens: 1, logprobs: 3, cachePrompt: false };
  return (await model.generate([{ role: "user", content }], options)).logprobs[0].top.map(
    ({ logprob }) => logprob,
  );
}
