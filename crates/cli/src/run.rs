//! `minnow run`: generates one reply or scores given ones, or holds an interactive chat at a terminal.

use std::{
    fs,
    hash::{BuildHasher, RandomState},
    io::{self, IsTerminal},
    path::Path,
};

use base64::prelude::*;
use minnow_engine::{Result, error};
use minnow_native::{
    Progress,
    files::{io_error, read_json, read_text},
    open::display_name,
    pictures::request_with_pictures,
    session::{History, SavedSession},
};
use minnow_runtime::{
    Event, Model, Reply, Request, ScoreKind, ScoreRequest, hub::HubName, openai::ModelKind,
};
use serde_json::{Value, json};

use crate::{args::Run, flag_names::explain, load::open_model, terminal::print};

pub struct Chat {
    args: Run,
    /// The request options, named as in the npm package.
    options: Value,
    model: Model,
    /// With a session, only the turns that could not be saved. Its file has the rest.
    history: History,
    session: Option<SavedSession>,
    /// The content parts of `--image`, until a turn has used them.
    pictures: Vec<Value>,
}

/// The id of the last reply's first tool call that has no result yet.
fn pending_tool_call(messages: &[Value]) -> Option<Value> {
    let results = messages.iter().rev().take_while(|message| message["role"] == "tool").count();
    Some(messages.iter().rev().nth(results)?["toolCalls"].get(results)?["id"].clone())
}

/// The picture is embedded, so that a session file does not depend on where it was. Its format is read from its bytes.
fn picture_part(path: &Path) -> Result<Value> {
    let bytes = fs::read(path).map_err(io_error("read", path))?;
    Ok(json!({ "type": "image", "image": format!("data:image/*;base64,{}", BASE64_STANDARD.encode(bytes)) }))
}

fn input_error(cause: io::Error) -> minnow_engine::Error {
    error!(InvalidArgument, "cannot read standard input: {cause}")
}

/// What `--render-prompt`, `--label` or `--score` prints in place of a reply.
fn report_without_reply(
    model: &mut Model,
    args: &Run,
    options: &Value,
    input: &Value,
    json: bool,
) -> Result<Option<String>> {
    if args.render_prompt {
        let prompt = model.render_prompt(&Request::from_json(input, options, 0)?)?;
        return Ok(Some(if json { format!("{}\n", json!({ "prompt": prompt })) } else { prompt }));
    }
    let (kind, texts) = match (&args.label, &args.score) {
        (labels, _) if !labels.is_empty() => (ScoreKind::Classify, labels),
        (_, continuations) if !continuations.is_empty() => (ScoreKind::Score, continuations),
        _ => return Ok(None),
    };
    let options = ScoreRequest::OPTIONS.iter().map(|&name| (name, options[name].clone())).collect();
    let results = model.score(0, ScoreRequest::from_json(kind, input, &json!(texts), &options)?)?;
    let line = |(result, text): (&Value, &String)| {
        let number = result.get("probability").unwrap_or(&result["logprob"]).as_f64().unwrap_or(f64::NAN);
        format!("{number:.4}\t{}\n", result["label"].as_str().unwrap_or(text))
    };
    let lines = results.as_array().into_iter().flatten().zip(texts).map(line);
    Ok(Some(if json { format!("{results}\n") } else { lines.collect() }))
}

impl Chat {
    pub fn open(mut args: Run, progress: Progress) -> Result<Self> {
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
            "schema": args.schema.as_deref().map(read_json).transpose()?,
            "showSchema": args.no_show_schema.then_some(false),
            "regex": args.regex,
            "grammar": args.grammar.as_deref().map(read_text).transpose()?,
            "tools": args.tools.as_deref().map(read_json).transpose()?,
            "toolChoice": args.tool_choice.as_deref().map(|choice| match choice {
                "auto" | "none" | "required" => json!(choice),
                name => json!({ "name": name }),
            }),
            "maxToolCalls": args.max_tool_calls,
            "thinking": args.thinking,
            "adapter": args.adapter.as_deref().map(display_name),
            "overflow": args.overflow.as_deref().unwrap_or(if args.raw { "error" } else { "drop-oldest" }),
            "tokenHealing": args.token_healing,
            "imageTokens": args.image_tokens,
        });
        // Checked before a download that may be long.
        Request::from_json(&json!(""), &options, 0)?;
        let session = args.session.as_deref().map(SavedSession::open).transpose()?;
        let pictures: Vec<_> = args.image.iter().map(|path| picture_part(path)).collect::<Result<_>>()?;
        if args.load.projector.is_none()
            && (!pictures.is_empty() || session.as_ref().map_or(Ok(false), SavedSession::has_pictures)?)
        {
            let missing =
                || error!(InvalidArgument, "a picture needs the model's mmproj file; give it as --projector");
            args.load.projector =
                Some(HubName::parse(&args.model.name)?.ok_or_else(missing)?.projector_name());
        }
        let adapters: Vec<_> = args.adapter.iter().map(|file| (display_name(file), file.clone())).collect();
        let model = open_model(&args.model, &args.load, None, &adapters, progress)?;
        // Other kinds of model have no template either, but their requests fail with the better advice.
        if let (false, ModelKind::Chat, Err(cause)) =
            (args.raw, ModelKind::of(&model.loaded), &model.loaded.template)
        {
            return Err(cause.clone());
        }
        Ok(Self { args, options, model, history: History::default(), session, pictures })
    }

    pub fn run(mut self, json: bool) -> Result<()> {
        if let Some(prompt) = self.args.prompt.take().or(self.args.continues.then(String::new)) {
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
                    Ok(Some(reply)) => eprintln!("[{:.1} tokens/s]", reply.decode_tokens_per_second),
                    Ok(None) => {}
                    Err(error) => eprintln!("minnow: {}", explain(error, "run")),
                }
            }
        }
    }

    /// Appends `text` to the history, as the user's message or a tool's result, and then any prefill. With
    /// `--continue`, the last reply is the prefill.
    fn begin_turn(&self, messages: &mut Vec<Value>, text: &str) -> Result<()> {
        if self.args.continues {
            let last = messages.last_mut().filter(|last| last["role"] == "assistant");
            last.ok_or_else(|| error!(InvalidArgument, "the session has no reply to continue"))?["prefix"] =
                true.into();
            return Ok(());
        }
        let content = match &self.pictures[..] {
            [] => json!(text),
            pictures => pictures.iter().cloned().chain([json!({ "type": "text", "text": text })]).collect(),
        };
        messages.push(match pending_tool_call(messages) {
            Some(id) => json!({ "role": "tool", "content": content, "toolCallId": id }),
            None => json!({ "role": "user", "content": content }),
        });
        let prefill = self.args.prefill.iter();
        messages.extend(prefill.map(|text| json!({ "role": "assistant", "content": text, "prefix": true })));
        Ok(())
    }

    /// One turn: prints the reply to `text` and saves it. Returns `None` if the flags ask for no reply.
    fn answer(&mut self, text: &str, json: bool) -> Result<Option<Reply>> {
        // Held until the turn is saved, and read only now, since other processes may share the file.
        let session = self.session.as_ref().map(SavedSession::lock).transpose()?;
        let mut history = self.history.clone();
        if let Some(session) = &session {
            let unsaved = std::mem::replace(&mut history, session.restore(&mut self.model)?);
            history.messages.extend(unsaved.messages);
        }
        if let Some(text) = &self.args.system {
            history
                .messages
                .splice(..history.system_messages(), [json!({ "role": "system", "content": text })]);
        }
        if self.options["overflow"] == "error" {
            history.dropped = 0;
        }
        let turn_start = history.messages.len();
        self.begin_turn(&mut history.messages, text)?;
        let input = if self.args.raw {
            json!({ "prompt": text, "suffix": self.args.suffix })
        } else {
            history.prompt()
        };
        if let Some(output) = report_without_reply(&mut self.model, &self.args, &self.options, &input, json)?
        {
            return print(&output).map(|()| None);
        }
        let request =
            request_with_pictures(&self.model, &input, &self.options, RandomState::new().hash_one(0))?;
        let mut reply = self.model.generate_with(0, request, |event| match event {
            Event::Token(_, piece) if !json => print(piece),
            Event::Reasoning(_, piece) if !json => {
                eprint!("{piece}");
                Ok(())
            }
            _ => Ok(()),
        })?;
        let has_dropped_more = reply.dropped_messages > 0;
        history.dropped += reply.dropped_messages;
        reply.dropped_messages = history.dropped;
        history.add_reply(&reply);
        self.pictures.clear();

        // Saved before the last output, since a closed pipe ends the process.
        let saved = session.as_ref().map(|session| session.save(&self.model, &history));
        match &saved {
            None => self.history = history.clone(),
            Some(Ok(())) => self.history = History::default(),
            Some(Err(_)) => self.history.messages.extend_from_slice(&history.messages[turn_start..]),
        }
        let calls: String = reply.tool_calls.iter().map(|call| format!("{}\n", call.to_json())).collect();
        let end = if reply.text.is_empty() && !calls.is_empty() { "" } else { "\n" };
        print(&if json { format!("{}\n", reply.to_json()) } else { format!("{end}{calls}") })?;
        if has_dropped_more && !json {
            eprintln!(
                "minnow: the context is full, so the model no longer sees the {} oldest messages",
                history.dropped
            );
        }
        if reply.dropped_tokens > 0 && !json {
            eprintln!(
                "minnow: the context is full, so {} of the prompt's tokens were left out",
                reply.dropped_tokens
            );
        }
        saved.transpose()?;
        if let Some(Err(error)) =
            session.map(|session| session.save_cache(&mut self.model, &history, &self.options))
        {
            eprintln!("minnow: the turn is saved, but its cache is not: {error}");
        }
        Ok(Some(reply))
    }
}
