//! `minnow run`: one reply, or a chat at a terminal.

use std::{
    hash::{BuildHasher, RandomState},
    io::{self, IsTerminal},
};

use minnow_engine::{Result, error};
use minnow_runtime::{Model, Reply, Request};
use minnow_toolkit::{Progress, files::read_text, open::ModelFiles, system};
use serde_json::{Value, json};

use crate::{args::Run, terminal::print};

pub struct Chat {
    args: Run,
    options: Value,
    model: Model,
    history: Vec<Value>,
}

fn input_error(cause: io::Error) -> minnow_engine::Error {
    error!(InvalidArgument, "cannot read standard input: {cause}")
}

impl Chat {
    pub fn open(args: Run, progress: Progress) -> Result<Self> {
        let options = json!({
            "temperature": args.temperature,
            "topK": args.top_k,
            "topP": args.top_p,
            "minP": args.min_p,
            "repeatPenalty": args.repeat_penalty,
            "seed": args.seed,
            "stop": args.stop,
            "maxTokens": args.max_tokens,
            "logprobs": args.logprobs,
        });
        // Checked before a download that may be long.
        Request::from_json(&json!(""), &options, 0)?;
        let load_options =
            args.device.options(args.context, args.chat_template.as_deref().map(read_text).transpose()?)?;
        let parts = ModelFiles::find(&args.model, progress)?.load(&load_options)?;
        if let (false, Err(cause)) = (args.raw, &parts.template) {
            return Err(error!(Template, "{cause} (here, --raw and --chat-template do that)"));
        }
        parts.placement.fallback_reason.iter().for_each(|reason| eprintln!("minnow: {reason}"));
        let model = Model::new(parts, &load_options, system::now_ms);
        if args.device.mlock {
            system::lock_memory()?;
        }
        let history = args.system.iter().map(|text| json!({ "role": "system", "content": text })).collect();
        Ok(Self { args, options, model, history })
    }

    pub fn run(mut self, json: bool) -> Result<()> {
        if let Some(prompt) = self.args.prompt.take() {
            return self.answer(&prompt, json).map(drop);
        }
        if !io::stdin().is_terminal() {
            return self.answer(&io::read_to_string(io::stdin()).map_err(input_error)?, json).map(drop);
        }
        loop {
            eprint!("> ");
            let Some(line) = io::stdin().lines().next().transpose().map_err(input_error)? else {
                return Ok(());
            };
            if !line.trim().is_empty() {
                match self.answer(&line, json) {
                    Ok(reply) => eprintln!("[{:.1} tokens/s]", reply.decode_tokens_per_second),
                    Err(error) => eprintln!("minnow: {error}"),
                }
            }
        }
    }

    fn answer(&mut self, text: &str, json: bool) -> Result<Reply> {
        let mut messages = self.history.clone();
        messages.push(json!({ "role": "user", "content": text }));
        let input = if self.args.raw { json!({ "prompt": text }) } else { json!(messages) };
        let request = Request::from_json(&input, &self.options, RandomState::new().hash_one(0))?;
        let reply = self.model.generate(0, request, |piece| if json { Ok(()) } else { print(piece) })?;
        print(&if json { format!("{}\n", reply.to_json()) } else { "\n".into() })?;
        messages.push(json!({ "role": "assistant", "content": reply.text }));
        self.history = messages;
        Ok(reply)
    }
}
