//! QLoRA: trains an adapter in f32 over a frozen model of any type.

mod checkpoint;
pub mod learner;
mod lessons;
pub mod lora;
pub mod optimiser;

use std::{
    fs,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use minnow_engine::{Result, ensure, format::TensorType, tokenizer::Tokenizer};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

pub use self::checkpoint::checkpoint_path;
use self::{
    checkpoint::{Checkpoint, State},
    learner::Learner,
    lessons::Lessons,
    lora::Lora,
    optimiser::{AdamW, length, schedule},
};
use crate::{
    Progress,
    corpus::digest,
    eval::ensure_same_vocabulary,
    files::{Output, ensure_distinct, hex, write_whole},
    gradient::{Network, Precision},
    math::Workers,
    original::Original,
    system::keep_freed_memory,
};

pub struct Training {
    pub data: PathBuf,
    pub teacher: Option<Original>,
    pub rank: usize,
    pub alpha: f32,
    pub learning_rate: f32,
    pub weight_decay: f32,
    pub clip: f32,
    pub epochs: usize,
    /// Overrides `epochs`.
    pub steps: Option<usize>,
    /// The most tokens in a step, unless one example has more.
    pub batch_tokens: usize,
    pub context: usize,
    pub skips_long: bool,
    /// The share of the examples to hold out.
    pub validation: f64,
    pub seed: u64,
    /// Of the adapter's file.
    pub kind: TensorType,
    pub save_every: Duration,
    /// Whether to ignore a checkpoint.
    pub restarts: bool,
}

impl State {
    /// Takes a step's loss. Says whether training is still sound: one hard step is no divergence, but a mean
    /// far above where it began is.
    fn observe(&mut self, loss: f32) -> bool {
        if self.optimiser.steps == 0 {
            (self.first_loss, self.recent_loss) = (loss, loss);
        }
        self.recent_loss += 0.2 * (loss - self.recent_loss);
        self.recent_loss < self.first_loss + self.first_loss.clamp(1.0, 3.0) + 1.0
    }
}

impl Training {
    pub fn run(
        &self,
        base: &Original,
        target: &Path,
        workers: &Workers,
        progress: Progress,
    ) -> Result<Value> {
        let (models, path) = (|| [base].into_iter().chain(&self.teacher), checkpoint_path(target));
        let inputs = || models().flat_map(|model| &model.files.paths).chain([&self.data]);
        // Not kept, so that a kill leaves nothing behind but the checkpoint.
        drop(Output::create_from(target, inputs())?);
        ensure_distinct(&path, inputs())?;
        for model in models() {
            Network::ensure_trainable(&model.spec).map_err(|error| error.within(model.files.name()))?;
        }
        if let Some(teacher) = &self.teacher {
            let [own, other] = [base, teacher].map(|model| Tokenizer::new(&model.header.metadata));
            ensure_same_vocabulary(&own?, &other?, "teacher")?;
            ensure!(
                base.spec.vocabulary == teacher.spec.vocabulary,
                InvalidArgument,
                "the teacher's head has another size"
            );
        }
        let (mut notes, mut lora) = (Vec::new(), Lora::new(base, self.rank, self.alpha)?);
        let lessons = Lessons::read(self, base, &mut notes)?;
        let (sources, data) = (
            Vec::from_iter(models().map(Original::sha256)),
            digest(lessons.training.iter().map(|it| &it.tokens)),
        );
        let metadata = &mut lora.header.metadata;
        metadata.set("minnow.finetune.version", 1);
        metadata.set("minnow.finetune.source_sha256", &sources[0][..]);
        metadata.set("minnow.finetune.data_sha256", &data[..]);
        // The rate is left out, so that a run which diverged can go on with a lower one.
        let run = json!([sources, data, self.rank, self.alpha, self.seed, lessons.steps]);
        let checkpoint = Checkpoint { path, run: hex(&Sha256::digest(run.to_string())) };
        let values = lora.start(self.seed);
        let saved = if self.restarts { None } else { checkpoint.load(values.len())? };

        keep_freed_memory();
        let load = |model, spec| Network::new(model, spec, Precision::Bytes, workers);
        let teacher = self.teacher.as_ref().map(|teacher| load(teacher, teacher.spec.clone())).transpose()?;
        let mut learner = Learner { lora: &lora, student: load(base, lora.spec.clone())?, teacher, workers };
        let mut state = match saved {
            Some(state) => state,
            None => {
                let first_validation = validate(&mut learner, &lessons, &values)?;
                State { optimiser: AdamW::new(values), first_loss: 0.0, recent_loss: 0.0, first_validation }
            }
        };
        let (resumed_at, start) = (state.optimiser.steps, Instant::now());
        let tokens = self.train(&mut learner, &lessons, (&mut state, &checkpoint), progress)?;
        let seconds = start.elapsed().as_secs_f64();
        let validation = validate(&mut learner, &lessons, &state.optimiser.values)?;
        if validation > state.first_validation {
            notes.push(
                "The validation loss rose. Train for fewer steps, at a lower rate, or on more data.".into(),
            );
        }
        write_whole(target, &lora.file(&state.optimiser.values, self.kind)?)?;
        drop(fs::remove_file(&checkpoint.path));
        Ok(json!({
            "steps": lessons.steps.len(),
            "resumedAt": resumed_at,
            "examples": lessons.training.len(),
            "validationExamples": lessons.validation.len(),
            "loss": { "first": state.first_loss, "last": state.recent_loss },
            "validationLoss": validation.map(|last| json!({ "first": state.first_validation, "last": last })),
            "tokensPerSecond": tokens as f64 / seconds,
            "notes": notes,
        }))
    }

    /// Gives the number of tokens that it took.
    fn train(
        &self,
        learner: &mut Learner,
        lessons: &Lessons,
        (state, checkpoint): (&mut State, &Checkpoint),
        progress: Progress,
    ) -> Result<usize> {
        let (mut gradient, mut tokens) = (vec![0.0; state.optimiser.values.len()], 0);
        let (start, first, mut saved) = (Instant::now(), state.optimiser.steps, None::<(Instant, usize)>);
        for (step, numbers) in lessons.steps.iter().enumerate().skip(first) {
            let examples: Vec<_> = numbers.iter().map(|&at| &lessons.training[at]).collect();
            gradient.fill(0.0);
            let is_finite = state.optimiser.values.iter().all(|value| value.is_finite());
            let loss = if is_finite {
                learner.lora.load(&state.optimiser.values, &mut learner.student)?;
                learner.loss(&examples, Some(&mut gradient))?
            } else {
                f32::NAN
            };
            // Only values whose loss has been seen, and is no worse than at the start, are known to be good.
            let is_due = saved.is_none_or(|(at, _)| at.elapsed() >= self.save_every);
            let is_sound = (loss + length(&gradient)).is_finite();
            if is_due && is_sound && (step == 0 || loss.max(state.recent_loss) <= state.first_loss + 0.5) {
                checkpoint.save(state)?;
                saved = Some((Instant::now(), step));
            }
            ensure!(
                is_sound && state.observe(loss),
                InvalidArgument,
                "the loss diverged at step {}, from {:.3} to {loss:.3}. {} keeps step {}; run again with a lower --learning-rate to go on from there",
                step + 1,
                state.first_loss,
                checkpoint.path.display(),
                saved.map_or(first, |(_, step)| step)
            );
            let rate = self.learning_rate * schedule(step, lessons.steps.len());
            state.optimiser.step(&gradient, rate, self.weight_decay, self.clip);
            tokens += examples.iter().map(|example| example.tokens.len()).sum::<usize>();
            let speed = tokens as f64 / start.elapsed().as_secs_f64();
            let label = format!("Training\tloss {:.4}, {speed:.0} tokens/s", state.recent_loss);
            progress(&label, (step + 1 - first) as u64, (lessons.steps.len() - first) as u64);
        }
        Ok(tokens)
    }
}

fn validate(learner: &mut Learner, lessons: &Lessons, values: &[f32]) -> Result<Option<f32>> {
    learner.lora.load(values, &mut learner.student)?;
    let examples: Vec<_> = lessons.validation.iter().collect();
    (!examples.is_empty()).then(|| learner.loss(&examples, None)).transpose()
}
